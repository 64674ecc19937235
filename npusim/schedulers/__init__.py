"""The timeline predictor and the policies that plan with it."""
