"""Pictures by URL. Every server is on loopback, and other addresses are only classified."""

import asyncio
import socket

import pytest
from aiohttp import web

from engine.backends.vllm.media import allowed_media_domains
from engine.pipeline.pictures import addresses, fetching, loading, memory
from engine.pipeline.pictures.fetching import Hosts
from engine.pipeline.pictures.media import Unreadable
from tests.support.net import free_port
from tests.support.pictures import asking, b64, drawing, part, saved
from tests.system.conformance.rig import JobError, outputs

PNG = saved(drawing())
ANSWER = {"role": "assistant", "content": "A drawing."}
MORE = {"role": "user", "content": "Say more."}


@pytest.fixture(autouse=True)
def _attach(fake, monkeypatch):
    monkeypatch.setenv("ENGINE_URL", fake.url)


@pytest.fixture
def listed(site, monkeypatch):
    """The site, on a worker whose owner allows it."""
    monkeypatch.setenv("PRIVATE_MEDIA_HOSTS", f"127.0.0.1:{site.port}")
    site.pages["/a.png"] = PNG
    return site


async def ask(*turns):
    await outputs({"messages": list(turns), "max_tokens": 1})


async def refusal(link):
    with pytest.raises(JobError) as caught:
        await ask(asking(part(link)))
    assert (caught.value.status, caught.value.param) == (400, "messages")
    return caught.value.message


def first_part(fake):
    return fake.calls[-1].body["messages"][0]["content"][0]


def redirect(location):
    async def page(request):
        return web.Response(status=302, headers={"Location": location, "Set-Cookie": "a=b"})

    return page


def resolve(monkeypatch, name, *answers):
    """Have `name` give these loopback addresses, one for each lookup."""
    real = socket.getaddrinfo
    remaining = list(answers)

    def getaddrinfo(host, *args, **options):
        if host == name and not remaining:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return real(remaining.pop(0) if host == name else host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def test_only_public_addresses_are_public():
    private = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 100.100.100.200 "
        "192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1%1 fd00:ec2::254 "
        "fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1::1 2001::1"
    )
    public = "93.184.216.34 172.32.0.1 2606:4700::1111 ::ffff:93.184.216.34 64:ff9b::5db8:d822"
    found = [ip for ip in f"{private} {public}".split() if addresses.is_public(addresses.parsed(ip))]
    assert found == public.split()


def test_a_public_address_of_this_machine_is_refused(monkeypatch):
    monkeypatch.setattr(addresses, "is_public", lambda address: True)
    assert not addresses.may_connect("127.0.0.1", "a.test", 80, [])


def test_the_owner_lists_names_addresses_ranges_and_ports():
    allowing = ["MinIO", "minio:9000", "http://minio:9000/", "10.0.0.5", "10.0.0.5:9000", "10.1.2.3/8"]
    others = ["mini", "minio:80", "10.0.0.50", "10.1.0.0/16", "fd00::/8", "", "[", "minio:x"]
    found = [
        entry for entry in allowing + others if addresses.may_connect("10.0.0.5", "minio", 9000, [entry])
    ]
    assert found == allowing
    assert addresses.may_connect("fd00::5", "fd00::5", 80, ["[FD00::5]:80"])


async def test_loopback_in_any_spelling_is_never_asked_and_one_message_tells_nothing(site, fake, monkeypatch):
    site.pages["/a.png"] = PNG
    resolve(monkeypatch, "inner.test", "127.0.0.1")  # and then it is unknown
    hosts = "127.0.0.1 LOCALHOST 127.1 2130706433 0x7f.0.0.1 0177.0.0.1 [::ffff:127.0.0.1] a:b@127.0.0.1"
    links = [f"HTTP://{host}:{site.port}/a.png" for host in (*hosts.split(), "inner.test", "inner.test")]
    links += [f"{site.url}/missing", f"http://127.0.0.1:{free_port()}/", "http://", "http://[/"]
    (message,) = {await refusal(link) for link in links}
    assert "`messages[0].content[0]`" in message and "PRIVATE_MEDIA_HOSTS" in message
    assert site.requests == fake.calls == []


async def test_a_file_is_never_opened(fake, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    assert "neither base64" in await refusal(f"file://{tmp_path}/a.png")
    assert fake.calls == []


async def test_a_listed_host_is_fetched_with_nothing_of_the_workers(listed, fake, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("ENGINE_API_KEY", "secret")
    listed.pages["/moved"] = redirect("/a.png?signature=a%2Fb%3d")
    await ask(asking(part(f"{listed.url}/moved")))
    assert first_part(fake) == part(PNG)
    assert listed.requests[1].raw_path == "/a.png?signature=a%2Fb%3d"
    assert set(listed.requests[1].headers) == {"Host", "User-Agent", "Accept", "Accept-Encoding"}


async def test_a_redirect_is_checked_like_the_link(listed, fake):
    for target in (f"{fake.url}/v1/models", "file:///a.png"):
        listed.pages["/moved"] = redirect(target)
        assert "not public" in await refusal(f"{listed.url}/moved")
    assert fake.other_calls == ["/v1/models"]  # Stoker's own
    listed.pages["/moved"] = redirect("/moved")
    assert "redirects more than 5 times" in await refusal(f"{listed.url}/moved")


async def test_the_address_that_is_connected_to_is_the_one_that_is_checked(listed, monkeypatch):
    monkeypatch.setenv("PRIVATE_MEDIA_HOSTS", "127.0.0.2")
    resolve(monkeypatch, "changing.test", "127.0.0.2", "127.0.0.1")
    for _ in range(2):
        assert "not public" in await refusal(f"http://changing.test:{listed.port}/a.png")
    assert listed.requests == []


async def test_audio_and_video_are_fetched_too(listed, fake):
    listed.pages |= {"/audio": b"RIFF....WAVE", "/list": b"#EXTM3U\nother.ts"}
    link = f"{listed.url}/audio"
    audio = {"type": "input_audio", "input_audio": {"data": link, "format": "wav"}}
    await ask(asking(audio, {"type": "video_url", "video_url": {"url": link}}))
    audio, video, _ = fake.calls[0].body["messages"][0]["content"]
    assert audio["input_audio"] == {"data": b64(b"RIFF....WAVE"), "format": "wav"}
    assert video["video_url"] == {"url": f"data:video/mp4;base64,{b64(b'RIFF....WAVE')}"}
    with pytest.raises(JobError, match="playlist"):
        await ask(asking({"type": "video_url", "video_url": {"url": f"{listed.url}/list"}}))


async def test_size_time_and_count_are_bounded(listed, monkeypatch):
    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(50_000))
            await asyncio.sleep(0)

    async def silent(request):
        await asyncio.Event().wait()

    listed.pages |= {"/endless": endless, "/silent": silent}
    monkeypatch.setattr(fetching, "MAX_BYTES", 1_000_000)
    assert "more than 1 MB" in await refusal(f"{listed.url}/endless")
    assert "status 404" in await refusal(f"{listed.url}/missing")
    twice = asking(part(f"{listed.url}/a.png"), part(f"{listed.url}/a.png"))
    for module, name, limit, words in (
        (loading, "MAX_URLS", 1, "past the 1 URLs"),
        (loading, "MAX_ADDED_BYTES", len(b64(PNG)), "may add to it"),
        (loading, "ALL_URLS_TIMEOUT_S", 0, "was not fetched in"),
        (memory, "MAX_HELD_BYTES", 10, "overloaded"),
    ):
        with monkeypatch.context() as patch, pytest.raises(JobError, match=words):
            patch.setattr(module, name, limit)
            await ask(twice)
    monkeypatch.setattr(loading, "URL_TIMEOUT_S", 0.05)
    assert "took more than 0.05 s" in await refusal(f"{listed.url}/silent")
    assert memory.Lease.held_by_all == 0


async def test_a_history_is_not_fetched_again_but_a_new_turn_is(listed, fake):
    turn = asking(part(f"{listed.url}/a.png"))
    await ask(turn)
    listed.pages["/a.png"] = changed = saved(drawing(1))
    await ask(turn, ANSWER, MORE)
    assert (first_part(fake), len(listed.requests)) == (part(PNG), 1)
    await ask(turn)
    assert first_part(fake) == part(changed)


async def test_a_dead_link_in_a_history_becomes_a_note_and_is_tried_once(listed, fake, caplog):
    for _ in range(2):
        await ask(asking(part(f"{listed.url}/gone?token=secret")), ANSWER, MORE)
    note = "[A picture was here, which you cannot see: it is a URL that was answered with status 404.]"
    assert first_part(fake) == {"type": "text", "text": note}
    assert len(listed.requests) == 1 and "secret" not in caplog.text


async def test_vllms_allowed_domains_still_hold(listed):
    domains = allowed_media_domains(["vllm", "--allowed-media-domains", "A.test", "b.test", "--port", "1"])
    assert domains == ("a.test", "b.test")
    with pytest.raises(Unreadable, match="--allowed-media-domains"):
        await fetching.fetch(f"{listed.url}/a.png", Hosts(["127.0.0.1"], domains), print)
    assert listed.requests == []


def test_the_cache_drops_what_was_used_longest_ago_and_what_has_expired():
    cache = memory.Cache(max_bytes=1000)
    outcome = memory.Outcome()
    for key in (b"a", b"b", b"a", b"c"):
        cache.put(key, outcome)
    assert [cache.get(key) for key in (b"a", b"b", b"c")] == [outcome, None, outcome]
    cache.put(b"a", outcome, lifetime_s=0)
    assert cache.get(b"a") is None
