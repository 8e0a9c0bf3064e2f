"""What counts as one Penn Treebank token, and how it is spelled."""

import unicodedata
from collections.abc import Iterable

import regex

# Each is cut after its third letter.
FUSED_WORDS = frozenset({"cannot", "gimme", "gonna", "gotta", "lemme", "wanna"})

_ABBREVIATIONS_IN_ANY_CASE = {
    "titles": "mr mrs ms messrs mme mlle dr drs prof profs sen sens rep reps atty attys lt col gen gov govs "
    "adm rev maj sgt cpl pvt capt pres lieut hon brig cmdr comdr pfc spc supt supts det jr sr esq ph.d ed.d",
    "places": "st ste ave blvd rd mt ft sq rt bldg",
    "months": "jan feb mar apr jun jul aug sep sept oct nov dec",
    "days": "mon tue tues wed thu thurs fri",
    "states": "ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn "
    "tenn va vt wis wisc wyo",
    "companies": "inc co cos corp ltd plc pty bros bancorp dept assn univ intl natl sys mfg elec invt assoc",
    "others": "etc al seq vs cf est ext tel adj adv treas alex jos wm cie ph",
}
_STATES_THAT_ARE_ALSO_WORDS = "Ark Az Del Ill La Mass Miss Ore Pa Tex Wash"


def _any_of(words: Iterable[str]) -> str:
    return "|".join(sorted(map(regex.escape, words), key=len, reverse=True))


_INITIALS = r"[A-Za-z](?:\.[A-Za-z])*"
_ABBREVIATION = (
    rf"(?:(?i:{_any_of(' '.join(_ABBREVIATIONS_IN_ANY_CASE.values()).split())})"
    rf"|(?=[A-Z])(?i:{_any_of(_STATES_THAT_ARE_ALSO_WORDS.split())})|{_INITIALS})\."
)
ABBREVIATION = regex.compile(_ABBREVIATION)

_ANY_APOSTROPHE = "['’‘‛`]"
_LETTER = r"[\p{L}\p{M}]"
_ALPHANUMERIC = r"[\p{L}\p{M}\p{Nd}]"
_WORD = rf"{_LETTER}{_ALPHANUMERIC}*+(?:[.!?]{_LETTER}{_ALPHANUMERIC}*+)*"
_PART = rf"(?:[dDoOlL]{_ANY_APOSTROPHE}{_ALPHANUMERIC})?{_ALPHANUMERIC}++"
_COMPOUND = rf"{_PART}(?:[-_‐‑]{_PART})*"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,]{{0,64}}+(?:-(?:[A-Za-z]\.{_INITIALS}\.|[A-Za-z0-9]+))+"
_SLASHED_PART = r"[A-Za-z0-9]++(?:-[A-Za-z]+){0,2}"
_CAPITALS_JOINED = r"[A-Z]++(?:[+&][A-Z]+)+"
_CLITIC = r"['’](?i:[smd]|re|ve|ll)"
_NEGATION = rf"(?i:n{_ANY_APOSTROPHE}t)"
_URL_BODY = r"""[^"<>|()]+[^"<>|.!?(){},-]"""

# Group 1 is the token. What a pattern matches after it is context, which is scanned again.
_PATTERNS = (
    *(rf"(?i)({word[:3]}){word[3:]}" for word in sorted(FUSED_WORDS)),
    r"(?i)('t)(?:is|was)",
    r"(</?[A-Za-z][\w:.-]*+/?>|&#\d+;)",
    rf"({_WORD}){_CLITIC}",
    rf"([A-Za-z]*[A-MO-Za-mo-z]){_NEGATION}",
    rf"({_WORD})",
    # Words that own their apostrophe: rock 'n' roll, 'em, the '90s, O'Neil, ma'am.
    r"(?i)(['’](?:n['’]|n$|em|till?|cause|[2-9]0s|\d\d$)|’n|(?:ol|somethin|dunkin|[ldj])['’]|c'mon|e'er|s'mores|li'l)",
    rf"([A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}})",
    rf"({_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*)",
    rf"([yY]['’]){_LETTER}",
    rf"((?i:https?)://{_URL_BODY})",
    rf"((?:www\.)?(?:[a-z]{{1,63}}\.){{1,8}}(?:com|net|org|edu)/{_URL_BODY})",
    r"([A-Za-z0-9][\w.+-]{0,63}@(?:[\w-]+\.)*[\w-]+)",
    rf"(@[A-Za-z_][A-Za-z_0-9]*|#{_LETTER}+)",
    rf"({_CLITIC}|{_NEGATION})(?:[^A-Za-z]|$)",
    rf"(?=’)({_CLITIC})",  # unlike a straight one, this cannot open a quotation
    r"(\d{1,2}[-/]\d{1,2}[-/]\d{2,4})",
    r"([-+]?(?:\d*+(?:[.:,]\d+)+|\d+))",
    r"((?:\d{1,4}-)?\d{1,4}[/⁄]\d{1,4})",
    rf"({_SLASHED_PART}(?:/{_SLASHED_PART}){{1,2}})",
    r"([A-Z]*\$|[cC]\+\+|[cCfF]#)",
    rf"({_ABBREVIATION})",
    *(rf"((?:{word})\.)[,;:]" for word in (_WORD, _COMPOUND, _DOTTED_COMPOUND, _CAPITALS_JOINED)),
    *(rf"({word})" for word in (_DOTTED_COMPOUND, _COMPOUND, _CAPITALS_JOINED)),
    r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])(?:[^A-Za-z]|$)",  # smileys
    r"(\.{3,}|-+|[?!]+|\*+|_+|#+|@+|<<|>>|'')",
    # Any other mark or symbol stands alone. The toolkit cannot read emoji, and drops them.
    r"((?=[\x00-\uffff])[\p{P}\p{S}\p{No}])",
)
RULES = tuple(regex.compile(pattern) for pattern in _PATTERNS)

_ENTITIES = {"&amp;": "&", "&quot;": '"', "&apos;": "'", "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
_PLAIN_CHARACTERS = str.maketrans({"\N{SOFT HYPHEN}": ""} | dict.fromkeys("“”«»‹›–—―…", '"'))  # dropped like a quote
# The toolkit keeps other scripts' punctuation as words. Here it goes, as in the vocabulary; English signs stay.
_PUNCTUATION = regex.compile(r"""["`?!,:;]|''?|\.+|-{1,4}|(?![\x00-\x7f•·§¶†‡‰′″])\p{P}""")
# The toolkit tells o’clock from o'clock. French and Italian elisions are straightened, as in the vocabulary.
_ELISION = regex.compile(
    r"(?<=\b(?i:[cdjlmnst]|\p{L}{0,6}(?:qu|ll)|un))(?<!\b\p{Lu}(?=’\p{Lu}))’(?!oeuvre)(?=(?i:[aeiouyhàâéèêîôœ]))"
)
_CLITIC_TOKEN = regex.compile(f"{_CLITIC}|{_NEGATION}")
_STRAIGHT_APOSTROPHES = str.maketrans("’‘‛", "'``")
_SIGNS = {"£": "#", "€": "$", "¤": "$", "¢": "cents"}
_FRACTIONS = {sign: unicodedata.normalize("NFKC", sign).replace("⁄", "/") for sign in "¼½¾⅓⅔"}
_ROUND_BRACKETS = str.maketrans({"(": "-lrb-", ")": "-rrb-"})
_SPELLINGS = {"[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"} | _SIGNS | _FRACTIONS


def plain_spelling(text: str) -> str:
    for entity, character in _ENTITIES.items():
        text = text.replace(entity, character)
    return _ELISION.sub("'", unicodedata.normalize("NFC", text).translate(_PLAIN_CHARACTERS))


def is_punctuation(token: str) -> bool:
    return _PUNCTUATION.fullmatch(token) is not None


def treebank_spelling(token: str) -> str:
    if _CLITIC_TOKEN.fullmatch(token):
        return token.translate(_STRAIGHT_APOSTROPHES)
    return _SPELLINGS.get(token) or token.translate(_ROUND_BRACKETS)
