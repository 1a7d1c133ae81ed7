"""Finding, configuring and calling what packages add to rec."""
