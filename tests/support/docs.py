"""The code blocks of the READMEs and the docs."""

import re

from tests.support import systems

PAGES = [*systems.ROOT.glob("README*.md"), *systems.ROOT.glob("docs/*.md")]


def blocks(*languages):
    found = (block for page in PAGES for block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S))
    return sorted({text for language, text in found if language in languages})


def block_with(text, language):
    (found,) = (block for block in blocks(language) if text in block)
    return found
