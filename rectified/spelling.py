"""Text that looks the same and is not."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from rectified.errors import InputError

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")


def appearance(text: str) -> str:
    """`text` with one kind of space, one way to write an accent, and nothing invisible."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def respelled(names: Sequence[str], spellings: Sequence[str]) -> list[str]:
    """`names`, with each replaced by its like among `spellings` if no name is spelt that way."""
    own, theirs = {*names}, {*spellings}
    likes = {appearance(name): name for name in spellings if name not in own}
    return [
        name if name in theirs or not likes else likes.pop(appearance(name), name) for name in names
    ]


def require_one_spelling(words: Iterable[str], where: str) -> None:
    """Refuse two words that nobody could tell apart."""
    spellings: dict[str, str] = {}
    for word in map(str, words):
        if (other := spellings.setdefault(appearance(word), word)) != word:
            raise InputError(
                f"{where} has both {other!a} and {word!a}, which differ only in a space, an "
                "invisible character or the encoding of an accent: spell them one way"
            )
