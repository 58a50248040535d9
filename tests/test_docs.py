"""Every Python snippet in the manual runs, and every link within it leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ddpfix.simulator import why_unavailable

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# For snippets that show a line of the reader's own script.
READERS_SCRIPT = """
import torch, ddpfix
model = torch.nn.Linear(8, 2)
loader = torch.utils.data.DataLoader([(torch.randn(8), 1)] * 16, batch_size=4)
criterion = torch.nn.CrossEntropyLoss()
"""


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    code = "\n".join([READERS_SCRIPT, *snippets(page)])
    if re.search(r"ddpfix\.(simulate|verify)", code) and (reason := why_unavailable()):
        pytest.skip(reason)
    if "load_checkpoint" in code and torch.__version__ < "2.6":
        pytest.skip("it refuses pickles on this torch")
    (tmp_path / "page.py").write_text(code)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
