"""`rec tune`: a search for the settings with which a job does best."""
