"""Sources and sinks of rows."""
