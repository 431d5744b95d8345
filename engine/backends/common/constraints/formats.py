"""The patterns of the string formats that are enforced. Any other `format` is only a description."""

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_MINUTE})"
_SECONDS = r"\d{1,6}(\.\d{1,6})?S"
_HOURS = rf"T(\d{{1,6}}H(\d{{1,6}}M)?({_SECONDS})?|\d{{1,6}}M({_SECONDS})?|{_SECONDS})"
_DAYS = r"(\d{1,4}Y(\d{1,4}M)?(\d{1,6}D)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D)"

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_SHORT_IPV6 = "|".join(
    f"({_GROUP}:){{{before}}}:({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" for before in range(1, 7)
)
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|::({_GROUP}(:{_GROUP}){{0,6}})?|{_SHORT_IPV6})"

_LABEL = "[a-zA-Z0-9]{1,30}(-[a-zA-Z0-9]{1,15}){0,2}"
_DOMAIN = rf"({_LABEL}\.){{1,4}}[a-zA-Z]{{2,18}}"
_EMAIL = rf"[\w+'-]{{0,29}}[\w+-](\.[\w+-]{{1,16}}){{0,2}}@{_DOMAIN}"
_PORT = r"(:([1-9]\d{0,3}|[1-5]\d{4}))?"
_URL_CHAR = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_PATH = f"{_URL_CHAR}{{0,500}}(#{_URL_CHAR}{{0,80}})?"
_PLACE = f"://({_DOMAIN}|localhost|{_IPV4}){_PORT}([/?]{_PATH})?"
_URI = f"([a-z][a-z0-9+]{{1,15}}{_PLACE}|(mailto:|urn:|tel:|file:///)[\\w+]{_PATH})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


HTTP_URL = f"https?{_PLACE}"
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d{{1,4}}W)",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": f"([a-zA-Z]{{1,30}}( [a-zA-Z]{{1,30}}){{0,3}} <{_EMAIL}>|{_EMAIL})",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,3}}",
    "idn-hostname": rf"{_LABEL}(\.{_LABEL}){{0,3}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"({_IPV4}|{_IPV6})",
    "uri": _URI,
    "url": _URI,
    "iri": _URI,
    "uri-reference": rf"({_URI}|[\w.~-]{{0,80}}(/{_PATH})?)",
    "iri-reference": rf"({_URI}|[\w.~-]{{0,80}}(/{_PATH})?)",
    "json-pointer": "(/([^~/]|~[01])*)*",
    "base64": "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?",
}
# These mean something to a validator, and have no pattern here.
REFUSED = (
    "regex",
    "uri-template",
    "relative-json-pointer",
    "json-string",
    "ipv4network",
    "ipv6network",
    "ipvanynetwork",
)
