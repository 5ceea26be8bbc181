"""The signs by which a name and its value are taken for a credential."""

import functools
import re

_OWNER = (
    "api|access|secret|private|account|auth|license|subscription|encryption|signing|session|refresh"
    "|wandb|comet|neptune|mlflow|openai|anthropic|hf|hub|huggingface|github|aws"
)
# These are matched against a name in lower case, with "_" between its words.
_SECRET_NAME = re.compile(
    r"pass(words?|wd|phrase)(_|\d|$)"
    r"|(^|_)(secrets?|credentials?|creds|authorization|cookies?|webhooks?)(_|\d|$)"
    r"|(^|_)(token|o?auth|pwd|pw|jwt|bearer)(_?\d+|_value|_string|_header)?$"
    r"|(^|_)(connection_string|storage_options)(_\d+)?$"
    rf"|(^|_)({_OWNER})_?(key|token)(_|\d|$)|(^|_)(api|access|secret|auth)_?(key|token)s(_|$)"
    rf"|^(key|token)_({_OWNER})$|(api|secret)key$|clientsecret$"
    r"|^pass$|(^|_)(db|sql|mysql|pg|redis|smtp|mail|ftp|sftp|ssh|proxy|user|admin)_pass$"
)
_SETTING_NAME = re.compile(
    # A tokenizer's special tokens, and the words of a prompt.
    r"(^|_)(pad|padding|bos|sos|eos|eot|bod|eod|unk|unknown|oov|sep|separator|delimiter|cls|class"
    r"|mask|blank|empty|null|space|line|break|start|end|stop|prefix|middle|suffix|fill|special"
    r"|image|video|audio|patch|tile|global|lang|language|question|answer|yes|no|label|target|prompt"
    r"|placeholder|initializer|instance|trigger|sentinel|pool|pooling|first|last|next|per)_token$"
    # Facts about a credential, such as where it is kept.
    r"|_(file|path|dir|env|var|name|type|kind|mode|method|format|length|len|size|count|limit"
    r"|metric|column|field|ttl|timeout|expiry|expires|expires_at|expires_in)$"
)
# Such a name is a credential's only if its value looks random.
_DOUBTFUL_NAME = re.compile(r"(^|_)(keys?|tokens?|pass|pat|auth|sas|sig|signature)(_|\d|$)")

# A piece of a vocabulary, such as <|im_start|>, [MASK] or |.
_MARKER = re.compile(r".{0,3}(<[^<>]{1,40}>|\[[A-Za-z_]+\d{0,3}\]).{0,3}|.{1,2}", re.DOTALL)
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_LONG_WORD = re.compile(r"[A-Za-z\d]{12,}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SHORTEST_KEY, _SHORTEST_PASSWORD = 16, 8
# A smaller number under a secret name may be a count, or a token's id in a vocabulary.
_SMALLEST_SECRET_NUMBER = 10**7

KNOWN_FORM = re.compile(
    r"""
    \b(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}  # Hugging Face, GitHub
    | \b(?:github_pat_|wandb_v1_|sk-)[\w-]{40,}  # GitHub, W&B, OpenAI, Anthropic
    | \b(?:glpat-|xox[abprs]-|ya29\.)[\w.-]{20,}  # GitLab, Slack, Google
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b | \bAIza[\w-]{35} | \b(?:dapi|sk-)[0-9a-f]{32}\b
    | (?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*  # A JSON web token
    | (?<=\bBearer\ )[\w.~+/=-]{16,}
    | (?:(?<=//hooks\.slack\.com/)|(?<=/api/webhooks/)|(?<=\.webhook\.office\.com/))[\w/@-]+
    | (?<=//api\.telegram\.org/bot)[\w:-]+
    | -----BEGIN[A-Z ]{0,20}PRIVATE\ KEY-----[\s\S]*?(?:-----END[A-Z ]{0,30}-----|\Z)
    """,
    re.VERBOSE,
)


def is_secret(name: str, value: str | int) -> bool:
    """Whether the whole of `value` is a credential, given the name that it stands under."""
    if not may_be_secret_name(name) or value == "" or isinstance(value, bool):
        return False
    words = words_of(name)
    if isinstance(value, int):  # YAML reads a password of digits as a number.
        is_long = value >= _SMALLEST_SECRET_NUMBER and not words.endswith("tokens")
        return is_secret_name(name) and (is_long or words.endswith(("password", "passwd")))
    if is_secret_name(name):
        is_of_vocabulary = "token" in words and (_MARKER.fullmatch(value) or not value.isascii())
        return looks_random(value) or not is_of_vocabulary
    return " " not in value.strip() and looks_random(value)


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether even a plain word under this name is a credential."""
    words = words_of(name)
    return bool(_SECRET_NAME.search(words)) and not _SETTING_NAME.search(words)


@functools.lru_cache(maxsize=4096)
def may_be_secret_name(name: str) -> bool:
    """Whether a random-looking text under this name is a credential."""
    words = words_of(name)
    return bool(_SECRET_NAME.search(words) or _DOUBTFUL_NAME.search(words))


def looks_random(text: str) -> bool:
    """True of generated keys, and not of layer1.0.conv2d_3x3 or BertForTokenClassification."""
    if len(text) < _SHORTEST_KEY:
        return False
    for word in _LONG_WORD.findall(text):
        pieces = len(_PIECE.findall(word))
        is_camel_case = word not in (word.lower(), word.upper()) and len(word) >= 4 * pieces
        if pieces >= 4 and not is_camel_case:
            return True
    return bool(_UUID.search(text))


def is_distinctive(text: str) -> bool:
    """Whether no other text would hold this one by chance, as it might hold "admin" or "gpt2"."""
    is_mixed = any(map(str.isdigit, text)) and any(map(str.isalpha, text))
    return len(text) >= (_SHORTEST_PASSWORD if is_mixed else _SHORTEST_KEY)


@functools.lru_cache(maxsize=4096)
def words_of(name: str) -> str:
    """Both AWSSecretKey and --aws-secret-key give aws_secret_key."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")
