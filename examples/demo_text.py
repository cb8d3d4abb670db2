"""Write the demo's text: Python's own documentation and some of its library's source.

Usage: python examples/demo_text.py FOLDER. Every tenth document goes to FOLDER/held-out, and the
others to FOLDER/train.
"""

import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def main(folder: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    # Some topics quote others whole, which would put held-out text into training.
    texts = set(topics.values())
    documents = sorted(t for t in texts if not any(t in other for other in texts - {t}))
    sources = sorted(library.glob("[a-h]*.py"))
    documents += [path.read_text("utf-8", "replace")[:20_000] for path in sources]
    for number, text in enumerate(documents):
        part = folder / ("held-out" if number % 10 == 5 else "train")
        part.mkdir(parents=True, exist_ok=True)
        (part / f"{number:03}.txt").write_text(text, "utf-8")
    print(f"{len(documents)} documents, {sum(map(len, documents)):,} characters, in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
