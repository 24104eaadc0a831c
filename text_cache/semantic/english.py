"""What the guards know of English. A word in none of these lists must be matched, so gaps cost hits."""

# Ways to say the same, as (pattern, replacement). They apply in order, ignoring case.
REWRITES = [
    (r"\bcan't\b|\bcannot\b", "can not"),
    (r"\bwon't\b", "will not"),
    (r"n't\b", " not"),
    (r"\b(what|who|where|when|how|why|it|that|there)'s\b", r"\1 is"),
    (r"'re\b", " are"),
    (r"'m\b", " am"),
    (r"'ve\b", " have"),
    (r"'ll\b", " will"),
    (r"(?<=\w)'s\b", ""),
    (r"\b(please|kindly)\b,?|^(hi|hello|hey)\b[,!]|\b(thanks|thank you)[.!]?$", ""),
    (r"^\s*(can|could|would|will) you (?=\w)", ""),
    (r"^\s*(tell me|explain|describe|do you know|i (?:want|would like|need) to know) (?=wh|how)", ""),
    (r"^\s*(tell me about|explain|describe|define|calculate|compute|work out) ", "what is "),
    (r"\bhow (do|can|could|would|should) (i|you|we|one)\b", "how to"),
    (
        r"^\s*(what (is|are) the )?(steps|way|instructions) (to|for)\b|^\s*i (want|need|would like) to\b",
        "how to",
    ),
    (r"^\s*(yes,|no,(?=.*\b(not|no)\b))", ""),  # Only where the rest says as much.
    (r"^\s*what (makes|causes)\b", "why"),
    (r"^\s*(?:how much|what) is (\d\S* \w+) in\b", r"convert \1 to"),
    *(
        (rf"^\s*how {adjective} (is|are|was|were)\b", rf"what \1 the {noun} of")
        for adjective, noun in (
            ("tall", "height"),
            ("wide", "width"),
            ("deep", "depth"),
            ("old", "age"),
            ("heavy", "weight"),
            ("big", "size"),
        )
    ),
    (r"\b(turn|switch) on\b", "enable"),
    (r"\b(turn|switch) off\b", "disable"),
    (r"\b(in order|so as) to\b", "to"),
    (r"\b(it is|is it) possible to\b|\b(is|are|am) able to\b", "can"),
    (r"\b(such as|for example|for instance)\b", "like"),
    (r"\bas well as\b", "and"),
    (r"\bnon-(?=\w)", "not "),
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
EMPTY = _words("a an the be been being do that which what there it its also then")

# One question may have these and the other not. But two of one group, one on each side, are a difference.
OPTIONAL_GROUPS = [
    _words("is was will"),
    _words("does was"),
    _words("can should must may"),
    _words("i you he she they"),
    _words("and or but"),
    _words("this those"),
]
PREPOSITIONS = _words("in of to from for with about by as")
NEVER_OPTIONAL = _words("can should must or i he she")
FORMS = {
    "is": "are am has have",
    "was": "were did had",
    "will": "shall",
    "can": "could",
    "may": "might",
    "should": "ought",
    "i": "me my mine we us our",
    "you": "your yours",
    "he": "him his",
    "she": "her hers",
    "they": "them their",
    "in": "on at within inside",
    "to": "into onto",
    "about": "regarding concerning",
    "with": "via through using",
    "this": "these",
    "not": "no",
    "each": "every",
}

# Embeddings place these close to their opposites and siblings, so only the very same word matches.
EXACT = _words("""
    not never without only except none always more less most least fewer unless until
    before after above below outside against versus
    first last next previous now today tomorrow yesterday tonight ago early late earlier later
    morning afternoon evening night second minute hour day week month quarter year daily weekly monthly yearly
    monday tuesday wednesday thursday friday saturday sunday spring summer autumn winter
    january february march april june july august september october november december
    north south east west left right top bottom front back half double twice
""")

# A reworded text may add or drop one of these, but not exchange it for another, nor start with another.
RELATIONS = _words("""
    who whom whose when where why how if since because than during over under up down off out near between
    all each any some both either many much few often sometimes still again once one
""")

OPPOSITES = """
    good/bad best/worst better/worse high/low higher/lower highest/lowest long/short big/small large/small
    fast/slow hot/cold old/new easy/hard cheap/expensive safe/dangerous true/false right/wrong public/private
    positive/negative local/remote add/remove add/delete create/delete open/close start/stop start/end
    buy/sell gain/lose win/lose send/receive read/write push/pull accept/reject allow/deny allow/block
    show/hide raise/lower rise/fall increase/reduce success/failure pass/fail love/hate input/output
    maximum/minimum max/min pros/cons lend/borrow arrive/depart man/woman men/women adult/child
"""

# The answer to such a request depends on its very words.
ABOUT_WORDING = _words("""
    translate translation spell spelling spelled pronounce rhyme rhymes proofread grammar grammatical
    rephrase paraphrase rewrite plural synonym antonym anagram syllables letters repeat say sentence typo
""")

NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "non", "dis")

# Common words that stand in for each other. An embedding can't tell these from mere relatives.
SYNONYMS = """
    make create build construct generate produce form
    get obtain acquire retrieve fetch
    use employ utilize utilise apply
    give provide offer supply return yield
    show display present view see
    include contain comprise consist encompass
    allow enable permit let
    need require necessary necessitate
    help assist aid facilitate
    find locate discover
    change alter modify adjust
    convert transform turn
    delete remove erase eliminate
    start begin commence initiate launch
    end finish complete
    run execute perform
    fix repair solve resolve
    choose select pick
    buy purchase
    keep retain preserve maintain
    check verify confirm
    describe explain outline detail
    specify indicate state mention
    combine merge join
    split divide separate
    handle manage process
    happen occur
    try attempt
    write wrote written author
    win won winner
    method way approach technique means
    purpose goal aim objective
    kind type sort
    problem issue difficulty trouble
    mistake error
    option choice alternative
    benefit advantage
    drawback disadvantage downside
    information info detail
    example instance illustration
    part portion section
    number count amount quantity
    tip advice suggestion recommendation guidance
    price cost
    picture image photo
    movie film
    folder directory
    parameter argument
    big large huge
    biggest largest
    small little tiny
    fast quick rapid
    cheap inexpensive affordable
    easy simple straightforward
    hard difficult
    main primary principal chief
    different various several multiple
    specific particular certain given
    whole entire full
    usually typically generally normally commonly
"""
