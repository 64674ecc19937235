"""Opens a page in Chromium, and lists what a reader would find wrong with it."""

import html
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

_INSPECT = """
const problems = [], slack = 1.5;
document.querySelectorAll("details").forEach(each => each.open = true);
if (document.documentElement.scrollWidth > innerWidth) problems.push("the page scrolls sideways");
performance.getEntriesByType("resource").forEach(each => problems.push("fetched " + each.name));
if (document.scripts.length > 1) problems.push("the page has a script");
function corners(text) {  // a line's box is taller than its glyphs
  const {x, y, width, height} = text.getBBox(), top = y + 0.2 * height, low = y + 0.85 * height;
  return [[x, top], [x + width, top], [x + width, low], [x, low]].map(
    point => new DOMPoint(...point).matrixTransform(text.getScreenCTM()));
}
function apart(a, b) {
  return [[a[0], a[1]], [a[1], a[2]], [b[0], b[1]], [b[1], b[2]]].some(([p, q]) => {
    const length = Math.hypot(q.x - p.x, q.y - p.y);
    const along = box => box.map(r => (r.x * (q.x - p.x) + r.y * (q.y - p.y)) / length);
    const [u, v] = [along(a), along(b)];
    return Math.min(Math.max(...u), Math.max(...v)) <= Math.max(Math.min(...u), Math.min(...v));
  });
}
for (const svg of document.querySelectorAll("figure svg")) {
  const frame = svg.getBoundingClientRect();
  const place = svg.closest("section").querySelector("h2").textContent;
  const texts = [...svg.querySelectorAll("text")].filter(each => each.getBBox().width);
  const boxes = texts.map(corners);
  texts.forEach((text, at) => {
    const outside = p => p.x < frame.left - slack || p.x > frame.right + slack
      || p.y < frame.top - slack || p.y > frame.bottom + slack;
    if (boxes[at].some(outside)) problems.push(`${place}: clipped: ${text.textContent}`);
    if (/mathdefault/.test(text.textContent)) problems.push(`${place}: ${text.textContent}`);
    for (let other = 0; other < at; other++)
      if (!apart(boxes[at], boxes[other]))
        problems.push(`${place}: overlap: ${text.textContent} and ${texts[other].textContent}`);
  });
}
document.body.textContent = "PROBLEMS" + JSON.stringify(problems) + "END";
"""


def problems_in(page):
    """Console messages, requests, scripts, and labels that overlap or are clipped."""
    # Only the inspector gets past the page's policy; anything else is logged as refused.
    text = Path(page).read_text("utf-8")
    text = text.replace("default-src 'none';", "default-src 'none'; script-src 'nonce-test';", 1)
    script = f"<script nonce='test'>addEventListener('load', () => {{{_INSPECT}}})</script>"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "page.html")
        copy.write_text(text.replace("</body>", f"{script}</body>"), "utf-8")
        flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--enable-logging=stderr",
            "--window-size=1000,800",
            f"--user-data-dir={folder}/profile",
            "--dump-dom",
        ]
        done = subprocess.run(
            ["chromium", *flags, copy.as_uri()], capture_output=True, text=True, timeout=180
        )
    found = re.search("<body>PROBLEMS(.*)END", done.stdout, re.DOTALL)
    assert found, done.stderr[-2000:]
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return console + json.loads(html.unescape(found[1]))
