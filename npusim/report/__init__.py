"""Figures, the HTML report and trace export."""
