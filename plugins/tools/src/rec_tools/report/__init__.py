"""`report.html`: one page on how a run went and on the model that it made."""
