"""What pip leaves behind for a package, without pip."""


def write_dist_info(folder, package, entry_points, requires=()):
    """The package counts as installed wherever `folder` is on the import path."""
    record = folder / f"{package}-1.dist-info"
    record.mkdir()
    lines = [f"Name: {package}", "Version: 1", *(f"Requires-Dist: {each}" for each in requires)]
    (record / "METADATA").write_text("\n".join(lines) + "\n")
    (record / "entry_points.txt").write_text(entry_points)
