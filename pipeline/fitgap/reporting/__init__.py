"""From stored results to the report: its numbers, tables, figures and pages."""
