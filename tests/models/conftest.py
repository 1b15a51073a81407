"""These tests need transformers: `nox -s models`."""

from collections import defaultdict
from importlib import util

collect_ignore_glob = [] if util.find_spec("transformers") else ["*.py"]


def pytest_terminal_summary(terminalreporter):
    """How the sweep's models ended."""
    endings = defaultdict(list)
    for report in terminalreporter.getreports("passed"):
        if ending := dict(report.user_properties).get("sweep"):
            endings[ending].append(report.nodeid.partition("[")[2].removesuffix("]"))
    for ending, names in sorted(endings.items()):
        listed = "" if ending == "equal" else f" ({', '.join(sorted(names))})"
        terminalreporter.write_line(f"{len(names)} model types: {ending}{listed}")
