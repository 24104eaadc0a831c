"""What the guards know of English: its grammar. What words mean is left to the NLI model."""

# Ways to say the same, as (pattern, replacement). They apply in order, ignoring case.
REWRITES = [
    (r"\bcan'?t\b|\bcannot\b", "can not"),
    (r"\bwon'?t\b", "will not"),
    (r"n't\b|(?<=\b(?:do|is))nt\b", " not"),
    (r"\b(does|did|are|was|were|has|have|would|should|could)nt\b", r"\1 not"),
    (r"\b(what|who|where|when|how|why|that|there)'?s\b|\b(it)'s\b", r"\1\2 is"),
    (r"'re\b", " are"),
    (r"'m\b|(?<=\bi)m(?= \w)", " am"),
    (r"'ve\b|(?<=\bi)ve\b", " have"),
    (r"'ll\b", " will"),
    (r"(?<=\bi)'d\b", " would"),
    (r"(?<=\w)'s\b", ""),
    (r"\b(can|could|would|will|do|did|are) u\b", r"\1 you"),
    (r"\b(please|kindly|pls|plz)\b,?", ""),
    (r"^\s*(can|could|would|will) (you|someone|anyone|somebody) (?=\w)", ""),
    (r"^\s*((tell|show) me|explain|describe|(do you|(does )?anyone) know|any idea) (?=wh|how)", ""),
    (r"^\s*i ((want|would like|need) to know|(am|was) wondering|wonder) (?=wh|how)", ""),
    (r"^\s*(tell me about|explain|describe|define|calculate|compute|work out) ", "what is "),
    (r"\bhow (do|can|could|would|should) (i|you|we|one)\b", "how to"),
    (
        r"^\s*(what (is|are) the )?(steps|way|instructions) (to|for)\b|^\s*i (want|need|would like) to\b",
        "how to",
    ),
    (r"^\s*(yes,|no,(?=.*\b(not|no)\b))", ""),  # Only where the rest says as much.
    (r"^\s*(?:how much|what) is (\d\S* \w+) in\b", r"convert \1 to"),
    (r"\b(is it possible|is there (a|any) way|am i able) to\b", "can I"),
    (r"\b(is|are|am) able to\b", "can"),
    (r"\b(have|has) to\b", "must"),
    (r"\b(such as|for example|for instance)\b|\be\.g\.", "like"),
]

ONE_AS_A_PRONOUN = (
    r"\b(?:the|this|that|which|any|each|same|new|another) one\b|(?<!-)\bone (?:of|can|may|must|should)\b"
)

# The same for arithmetic, once numbers are digits. N stands for a number.
ARITHMETIC = [
    (r"(?:the )?sum of N and N|add N (?:and|to) N", "+"),
    (r"(?:the )?product of N and N|multiply N (?:and|by) N", "*"),
    (r"divide N by N", "/"),
]
OPERATORS = {
    "+": "plus",
    "-": "minus|\u2212",
    "*": "times|multiplied by|\u00d7",
    "/": "divided by|\u00f7",
    "^": "to the power of",
}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Never compared.
EMPTY = _words(
    "a an the be been being do that which what there it its also then exactly actually basically really"
)

# One question may have these and the other not. But two of one group, one on each side, are a difference.
OPTIONAL_GROUPS = [
    _words("is was will"),
    _words("does was"),
    _words("can should must may"),
    _words("i you he she they"),
    _words("and or but"),
    _words("this those"),
]
PREPOSITIONS = _words("in of to from for with about by as through")
FORMS = {
    "is": "are am",
    "has": "have",
    "was": "were did had",
    "will": "shall",
    "can": "could",
    "may": "might",
    "should": "ought",
    "i": "me my mine we us our",
    "you": "your yours ur",
    "he": "him his",
    "she": "her hers",
    "they": "them their",
    "in": "on at within inside",
    "to": "into onto",
    "about": "regarding concerning",
    "with": "via using",
    "this": "these",
    "not": "no",
    "each": "every",
    "if": "whether",
}
AUXILIARIES = _words("""
    is are am was were be been being do does did has have had will would can could should must may
""")
MODALS = _words("can should must may will")
QUESTION_WORDS = _words("what which who whom whose when where why how")

# The model often overlooks these, so only a long and reworded text may lack one.
LIMITS = _words("never without only except least most unless until before after last")

# A question may add or drop one of these, but not exchange it for another.
RELATIONS = _words("""
    who whom whose when where why how if since because than during over under up down off out near between
    all each any some both either many much few often sometimes still again once one
""")

# What a stemmer can't see. Each verb is followed by its past forms.
IRREGULAR_VERBS = """
    become/became begin/began/begun break/broke/broken bring/brought build/built buy/bought catch/caught
    choose/chose/chosen come/came draw/drew/drawn drink/drank/drunk drive/drove/driven eat/ate/eaten
    fall/fell/fallen feel/felt fight/fought find/found fly/flew/flown forget/forgot/forgotten
    freeze/froze/frozen get/got/gotten give/gave/given go/went/gone grow/grew/grown hold/held keep/kept
    know/knew/known lead/led lend/lent lose/lost make/made mean/meant meet/met pay/paid run/ran say/said
    see/saw/seen sell/sold send/sent sing/sang/sung speak/spoke/spoken spend/spent steal/stole/stolen
    take/took/taken teach/taught tell/told think/thought wear/wore/worn win/won write/wrote/written
"""

# Signs of an English text.
COMMON = QUESTION_WORDS | _words("""
    the and you your with this that it is are does can should to of for from my
""")

# The answer to such a request depends on its very words.
ABOUT_WORDING = _words("""
    translate translation spell spelling spelled pronounce rhyme rhymes proofread grammar grammatical
    rephrase paraphrase rewrite plural synonym antonym anagram syllables letters repeat say sentence typo
""")
