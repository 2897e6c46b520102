"""Splitting English clinical text into words, and marking those that are negated or hedged, after NegEx."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

DENIED, HEDGED, AFFIRMED = 0.0, 0.5, 1.0
MOST_CHARACTERS = 1_000_000

# A line break ends a sentence, unless the text was only wrapped there.
_TOKEN = re.compile(r"(?P<stop>[;!?]|\.(?!\d)|\n(?![ \t]*[a-z]))|,|[^\W_]+(?:[.'/][^\W_]\b)?")
_NOT_AN_END = {"\n": {",", "of", "or", "and", "for", "any"}, ".": {"e.g", "i.e", "dr", "vs"}}
"""After these words, a line break or a full stop ends no sentence."""
_REWRITTEN = {
    re.compile("\N{RIGHT SINGLE QUOTATION MARK}"): "'",
    re.compile(r"(?i)\bnon[- ](?=\w)"): "non",  # A non-productive cough is no productive cough.
    re.compile("\\([-\N{MINUS SIGN}\N{EN DASH}]\\)"): " ruled out ",
    re.compile(r"\(\+\)"): " has ",
}


@lru_cache(100_000)
def _stem(word: str) -> str:
    """The word in one form for its cases, accents, plurals, and British and American spellings."""
    word = "".join(part for part in unicodedata.normalize("NFKD", word.lower()) if not unicodedata.combining(part))
    word = re.sub(r"(?<=\w\w)ies$", "y", word.removesuffix("'s"))
    word = re.sub(r"(?<=ss|sh|ch)es?$|(?<=\w\w[^sui])s$", "", word)
    return re.sub(r"[ao]e(?=\w)", "e", word).replace("our", "or")


def _sentences(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    for pattern, plain in _REWRITTEN.items():
        text = pattern.sub(plain, text)
    for token in _TOKEN.finditer(text):
        if not token["stop"]:
            words.append(_stem(token[0]))
        elif words and words[-1] not in _NOT_AN_END.get(token[0], ()):
            yield words
            words = []
    yield words


def word_spans(text: str) -> list[tuple[int, int]]:
    """Return where each word of `clauses` starts and ends in the text, as it was before any rewriting."""
    places = [(at, at + 1) for at in range(len(text))]
    for pattern, plain in _REWRITTEN.items():
        moved = []
        done = 0
        for match in pattern.finditer(text):
            moved += places[done : match.start()] + [(places[match.start()][0], places[match.end() - 1][1])] * len(
                plain
            )
            done = match.end()
        places = moved + places[done:]
        text = pattern.sub(plain, text)
    words = (token for token in _TOKEN.finditer(text) if not token["stop"] and _stem(token[0]) != ",")
    return [(places[word.start()][0], places[word.end() - 1][1]) for word in words]


def term_key(text: str) -> str:
    """A term in the form in which it is looked up."""
    return " ".join(word for words in _sentences(text) for word in words if word != ",")


class _Cue(NamedTuple):
    """The certainty that a phrase such as "no" or "possible" gives to the words around it."""

    following: float | None = None
    """The certainty of the words from here to the end of the sentence, or to a word such as "but"."""
    preceding: float | None = None
    """Of the words back to the last comma."""
    preceding_if_last: float | None = None
    """The same, where a comma or a stop comes next: "fever: absent", but not "fever and absent reflexes"."""


_CUES = {
    tuple(term_key(words).split()): cue
    for cue, listed in {
        _Cue(DENIED, None, DENIED): "no|denies|denied|nil",
        _Cue(DENIED): "not|without|w/o|never|neither|nor|deny|denying|negative for|free of|absence of|resolution of"
        "|doesn't|didn't|isn't|hasn't|don't|family history|mother|father|sister|brother|if|return for|risk of",
        _Cue(None, DENIED): "not seen|not present|not found|not observed|not detected|not identified|is absent"
        "|are absent|has resolved|have resolved|was excluded|was ruled out|is ruled out|been ruled out",
        _Cue(DENIED, DENIED, DENIED): "ruled out",
        _Cue(None, None, DENIED): "absent|none|negative|resolved|excluded|free",
        _Cue(HEDGED, None, HEDGED): "possible|possibly|probable|suspected|unlikely|questionable",
        _Cue(HEDGED): "may|might|query|rule out|r/o|concern for|concerning for|suspicion of|suspicious for"
        "|cannot exclude|cannot rule out|evaluate for",
        _Cue(None, HEDGED): "not ruled out|not excluded|not be ruled out|not be excluded|cannot be ruled out"
        "|cannot be excluded",
        _Cue(AFFIRMED): "but|however|although|though|except|apart from|aside from|reports|complains|presents|has"
        "|positive for|now|still|cause of|cause for|reason for",
        _Cue(): "no change|no increase|no improvement|no worsening|not only|not improved|without difficulty",
    }.items()
    for words in listed.split("|")
}
_LONGEST_CUE = max(map(len, _CUES))
_FIRST_WORDS = {words[0] for words in _CUES}
_BRIEF_DENIALS = {"no", "not", "without", "w/o", "nil"}
"""They may deny one finding among others. "Denies" and "family history" always begin a list."""
_DESCRIBED = set(
    term_key(
        "mild mildly moderate severe slight slightly marked faint some occasional intermittent scattered diffuse "
        "bilateral bibasilar bibasal left right persistent ongoing present"
    ).split()
)
_LONGEST_LIST = 60
_PLACED = {"at", "on", "over", "in", "with", "since"}


def _is_new_finding(words: list[str], *, in_list: bool) -> bool:
    """Whether the words after a comma describe a finding, as in "no distress, crackles at the base"."""
    own = set(takewhile(lambda word: word != ",", words))
    return {"or", "nor"}.isdisjoint(words) and bool(own & _DESCRIBED or (own & _PLACED and not in_list))


def clauses(text: str, *, described_findings: bool = False) -> Iterator[tuple[list[str], list[float]]]:
    """The words between commas and stops, and the certainty of each.

    With `described_findings`, a denial ends at a finding that is given a place, a side or a degree.
    """
    for words in _sentences(text):
        current, at = AFFIRMED, 0
        clause: list[str] = []
        certainty: list[float] = []
        settled = 0  # No cue reaches back over an earlier one.
        denied = 0  # How many findings a brief denial has covered.
        while at < len(words):
            length, cue = _cue_at(words, at)
            found, at = words[at : at + length], at + length
            if found == [","]:
                yield clause, certainty
                clause, certainty, settled = [], [], 0
                if (
                    denied
                    and described_findings
                    and _is_new_finding(words[at : at + _LONGEST_LIST], in_list=denied > 1)
                ):
                    current, denied = AFFIRMED, 0
                denied += bool(denied)
                continue
            is_last = cue.preceding_if_last is not None and words[at : at + 1] in ([], [","])
            if (preceding := cue.preceding_if_last if is_last else cue.preceding) is not None:
                certainty[settled:] = [min(each, preceding) for each in certainty[settled:]]
            clause += found
            certainty += [current] * length
            if cue != _Cue():
                settled = len(clause)
            if cue.following is not None and not is_last:
                denied = int(" ".join(found) in _BRIEF_DENIALS and bool(denied or current != DENIED))
                current = AFFIRMED if cue.following == AFFIRMED else min(current, cue.following)
        yield clause, certainty


def _cue_at(words: list[str], at: int) -> tuple[int, _Cue]:
    if words[at] in _FIRST_WORDS:
        for length in range(min(_LONGEST_CUE, len(words) - at), 0, -1):
            if (cue := _CUES.get(tuple(words[at : at + length]))) is not None:
                return length, cue
    return 1, _Cue()
