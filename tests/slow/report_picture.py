"""A picture of a model's report: PYTHONPATH=build/python python tests/slow/report_picture.py IN OUT

The README's is that of tools/demo/fashion_cnn.onnx. It needs Pillow and Debian's chromium.
"""

import argparse
import io
import sys
from pathlib import Path

from PIL import Image

import lowbit

sys.path.append(str(Path(__file__).parents[1] / "tools/python"))
from browser import Browser

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("picture")
parser.add_argument("--width", type=int, default=1240)
parser.add_argument("--height", type=int, default=450)
options = parser.parse_args()

browser = Browser(options.width, options.height)
browser.open(lowbit.lower(options.model, verify=True, samples=1).to_html())
browser.click(".node[data-layer]", 1)
browser.evaluate("document.querySelector('h2 + p').scrollIntoView(); scrollBy(0, -8)")
picture, problems = Image.open(io.BytesIO(browser.picture())), browser.problems()
browser.close()
picture.convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(options.picture, optimize=True)
sys.exit(str(problems) if problems else 0)
