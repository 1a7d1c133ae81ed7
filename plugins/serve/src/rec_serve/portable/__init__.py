"""`export.network`: a ranking model as one file for other runtimes, in ONNX or as a `torch.export` program.

Every `rec` command imports this module, so it loads nothing heavy.
"""

from pathlib import Path

import rec


@rec.hookimpl
def rec_write_network(job: "rec.Job", network: "rec.PortableNetwork", file: Path) -> bool:
    from rec_serve.portable.writing import write_network

    write_network(job, network, file)
    return True
