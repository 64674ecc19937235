"""Tables, the summary and the results folder."""
