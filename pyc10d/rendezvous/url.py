"""The init_method argument."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

_FORMS = "'env://', 'tcp://HOST:PORT' (an IPv6 address in brackets) or 'file:///ABSOLUTE/PATH'"
_NUMBERS = ("rank", "world_size")
_IGNORED = ("use_libuv",)  # chooses between two servers of torch's


@dataclass(frozen=True)
class Url:
    master: tuple[str, int] | None
    path: str | None
    numbers: dict[str, int]

    def merged(self, name: str, argument: int | None) -> int | None:
        value = self.numbers.get(name, argument)
        if argument not in (None, value):
            raise ValueError(f"{name} is {argument}, but {value} in init_method; give it once")
        return value


def _numbers(query: str) -> dict[str, int]:
    numbers = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name in _IGNORED:
            continue
        if name not in _NUMBERS or name in numbers or not value.strip().isdecimal():
            raise ValueError(
                f"init_method may end as in '?rank=0&world_size=2', but has '{name}={value}'"
            )
        numbers[name] = int(value)
    return numbers


def parse(init_method: object) -> Url:
    if not isinstance(init_method, str | None):
        raise TypeError(f"init_method must be a URL such as 'env://', not {init_method!r}")
    malformed = ValueError(f"init_method must be {_FORMS}, not {init_method!r}")
    try:
        parts = urlsplit("env://" if init_method is None else init_method.strip(), "", False)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise malformed from None
    if parts.scheme == "env" and not parts.netloc:
        return Url(None, None, _numbers(parts.query))
    if parts.scheme == "tcp" and host and port:
        return Url((host, port), None, _numbers(parts.query))
    if parts.scheme == "file" and host in (None, "localhost") and parts.path.startswith("/"):
        return Url(None, unquote(parts.path), _numbers(parts.query))
    raise malformed
