"""Self-contained exports, and scoring with them."""
