"""An MkDocs hook that turns each `math` block into MathML, which browsers show without a script."""

import re

from latex2mathml.converter import convert


def on_page_markdown(markdown: str, **_: object) -> str:
    def rendered(block: re.Match[str]) -> str:
        return f'<div class="equation">{convert(block[1], display="block")}</div>'

    return re.sub(r"```math\n(.*?)\n```", rendered, markdown, flags=re.DOTALL)
