"""Builds the manual with every warning as an error, and checks its API page."""

import html
import re
import subprocess
from pathlib import Path

built = subprocess.run(["zensical", "build", "--strict", "--clean"], capture_output=True, text=True)
# Zensical prints warnings about docstrings, and does not count them.
assert (built.returncode, built.stderr.strip()) == (0, "No issues found"), built.stderr

page = Path("site/reference/api/index.html").read_text("utf-8")
text = html.unescape(re.sub(r"<[^>]+>", "", page))

assert "<blockquote>" not in page, "An example is shown as a quotation."
optional = re.findall(r"rho0 \([^)]*?(, default:\s+[^)]+)?\)", " ".join(text.split()))
assert len(optional) >= 10, "The coefficients are not listed."
assert all(optional), "An optional coefficient is shown without its default."
for option in "batch_size", "resume":
    assert f'id="optax_ts.training.config.TrainConfig.{option}"' in page, option
signatures = re.findall(r'<div class="[^"]*doc-signature.*?</div>', page, re.DOTALL)
lines = html.unescape(re.sub(r"<[^>]+>", "", "\n".join(signatures))).splitlines()
assert max(map(len, lines)) <= 80, "A signature does not wrap."
