"""From records to rows, findings, tables, plots and the report."""
