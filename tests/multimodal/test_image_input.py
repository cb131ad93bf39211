"""Image files as people save them, bad ones, and where they may come from."""

import base64
import http.server
import io
import json
import os
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from helpers import tiny
from helpers import tiny_vision as vision
from helpers.harness import Server
from helpers.tiny_vision import encoded, messages, random_image

IMAGE = random_image(48, 32)


def scores(server, image):
    return vision.served_scores(server, image)[1]


def error_message(server, *images, **fields):
    reply = server.send("/v1/chat/completions", {"messages": messages(*images), "max_tokens": 1} | fields)
    assert reply.status == 400
    return json.load(reply)["error"]["message"]


def with_alpha(mode):
    image = IMAGE.convert(mode)
    image.putalpha(random_image(48, 32, 5).convert("L"))
    return image


def with_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def as_displayed(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


FILES = {
    "grey": encoded(IMAGE.convert("L")),
    "one bit": encoded(IMAGE.convert("1")),
    "palette": encoded(IMAGE.quantize(30)),
    "palette with a clear colour": encoded(IMAGE.quantize(4), transparency=1),
    "alpha": encoded(with_alpha("RGB")),
    "grey with alpha": encoded(with_alpha("L")),
    "JPEG": encoded(IMAGE, "JPEG"),
    "progressive JPEG with a trailer": encoded(IMAGE, "JPEG", progressive=True) + b"more",
    "grey JPEG": encoded(IMAGE.convert("L"), "JPEG"),
    "CMYK JPEG": encoded(IMAGE.convert("CMYK"), "JPEG"),
    "WebP": encoded(IMAGE, "WEBP"),
    "WebP with alpha": encoded(with_alpha("RGB"), "WEBP", lossless=True),
    "animated GIF": encoded(IMAGE, "GIF", save_all=True, append_images=[random_image(48, 32, 9)]),
    "animated WebP": encoded(IMAGE, "WEBP", lossless=True, save_all=True, append_images=[random_image(48, 32, 9)]),
    "turned PNG": encoded(IMAGE, **with_orientation(8)),
    "turned WebP": encoded(IMAGE, "WEBP", lossless=True, **with_orientation(6)),
} | {f"JPEG in orientation {way}": encoded(IMAGE, "JPEG", **with_orientation(way)) for way in range(2, 9)}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_pillow_shows_it(vision_server, name):
    assert tiny.error(scores(vision_server, FILES[name]), scores(vision_server, as_displayed(FILES[name]))) < 0.03


def test_sixteen_bits_are_scaled_to_eight(vision_server):
    grey = IMAGE.convert("L")
    assert scores(vision_server, Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)) == scores(
        vision_server, grey
    )


def test_data_urls_as_tools_write_them(vision_server):
    file = encoded(IMAGE)
    for text in [base64.encodebytes(file).replace(b"\n", b"\r\n"), base64.urlsafe_b64encode(file).rstrip(b"=")]:
        assert scores(vision_server, "DATA:image/jpeg;charset=utf-8;base64," + text.decode()) == scores(
            vision_server, IMAGE
        )


def png_claiming(width, height):
    """A small PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return encoded(IMAGE)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(IMAGE)[33:]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "not a PNG"),
        (encoded(IMAGE, "BMP"), "not a PNG"),
        (encoded(IMAGE)[:-40], "damaged"),
        (encoded(IMAGE, "JPEG")[:-40], "cut short"),
        (encoded(IMAGE, "WEBP")[:-40], "damaged"),
        (encoded(IMAGE, "GIF")[:-40], "damaged"),
        (b"GIF89a\1\0\1\0" + encoded(Image.new("P", (2000, 2000)), "GIF")[10:], "damaged"),
        (png_claiming(30000, 30000), "30000 × 30000 pixels"),
        (png_claiming(201, 1), "at most 200 times"),
        ("data:image/png;base64,%%%", "base64 is broken"),
        ("data:image/png,abc", "must be in base64"),
        ("cat.png", "must be a data, http, https or file URL"),
        ("file:///absent.png", "without --allowed-local-media-path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_bad_image_is_refused_by_name(vision_server, image, message):
    error = error_message(vision_server, IMAGE, image)
    assert message in error and "messages[0].content[1].image_url" in error


def test_damaged_files_never_break_the_server(vision_server):
    random = np.random.default_rng(3)
    for file in list(FILES.values()) * 8:
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[random.integers(0, min(len(file), 300), 3)] = random.integers(0, 256, 3)
        assert vision_server.send("/tokenize", {"messages": messages(damaged.tobytes())}).status in (200, 400)


def test_prompts_that_cannot_take_their_images(vision_server, server):
    # These are refused from their headers: decoding them would fail.
    assert "maximum context length is 2048" in error_message(vision_server, *[png_claiming(9000, 9000)] * 4)
    assert "take it out of the text" in error_message(vision_server, messages=messages(IMAGE, text=vision.PLACEHOLDER))
    assert "cannot be truncated" in error_message(vision_server, IMAGE, truncate_prompt_tokens=5)
    assert "this model takes none" in error_message(server, IMAGE)


@pytest.fixture(scope="module")
def site():
    """Serves IMAGE, redirects `/to/URL`, and keeps `/slow` waiting until it is told."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site_server.visits.append(self.path)
            if self.path == "/slow":
                site_server.waiting.release()
                site_server.go.wait(10)
            is_redirect = self.path.startswith(("/to/", "/loop"))
            self.send_response(302 if is_redirect else 404 if self.path == "/absent" else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(encoded(IMAGE))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site_server:
        site_server.visits = []
        site_server.go = threading.Event()
        site_server.waiting = threading.Semaphore(0)
        threading.Thread(target=site_server.serve_forever, daemon=True).start()
        yield site_server
        site_server.shutdown()


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    for folder in ["open", "open-not"]:
        (root / folder).mkdir()
        IMAGE.save(root / folder / "a b.png")
    (root / "open/in.png").symlink_to("a b.png")
    (root / "open/out.png").symlink_to("../open-not/a b.png")
    os.mkfifo(root / "open/pipe.png")
    return root


@pytest.fixture(scope="module")
def media_server(vision_model, media):
    flags = ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", media / "open"]
    with Server(vision_model, *flags, "--limit-mm-per-prompt", '{"image": 2}', env={"NO_PROXY": "*"}) as running:
        yield running


def test_urls_are_fetched_only_from_allowed_hosts(vision_server, media_server, site):
    allowed, other = (f"http://{host}:{site.server_port}" for host in ["127.0.0.1", "localhost"])
    for url in [f"{allowed}/a b.png", f"{allowed}/to//a.png", f"{allowed}/to/{allowed}/a.png"]:
        assert scores(media_server, url) == scores(vision_server, IMAGE)
    assert "404" in error_message(media_server, f"{allowed}/absent")
    assert "redirects more than" in error_message(media_server, f"{allowed}/loop")
    assert "not, a valid http" in error_message(media_server, f"{allowed}/to/file:///absent.png")
    assert "--allowed-media-domains" in error_message(vision_server, f"{allowed}/secret")
    for url in [f"{other}/secret", f"{allowed}/to/{other}/secret", other.replace("//", "//127.0.0.1@") + "/secret"]:
        assert 'does not list "localhost"' in error_message(media_server, url)
    assert "at most 2 image(s)" in error_message(media_server, *[f"{allowed}/secret"] * 3)
    assert "/secret" not in site.visits


@pytest.mark.serial
def test_slow_downloads_hold_up_no_other_request(media_server, site):
    url = f"http://127.0.0.1:{site.server_port}/slow"
    clients = [threading.Thread(target=scores, args=(media_server, url)) for _ in range(16)]
    for client in clients:
        client.start()
        assert site.waiting.acquire(timeout=10)
    media_server.post("/v1/completions", prompt="a", max_tokens=1)
    scores(media_server, IMAGE)
    assert all(client.is_alive() for client in clients)
    site.go.set()
    for client in clients:
        client.join()


def test_files_are_read_only_within_the_allowed_folder(vision_server, media_server, media):
    for url in [f"file://{media}/open/a%20b.png", f"{media}/open/in.png"]:
        assert scores(media_server, url) == scores(vision_server, IMAGE)
    for path in ["open-not/a b.png", "open/../open-not/a b.png", "open/out.png", "open/pipe.png", "absent", "open"]:
        assert "not a file within" in error_message(media_server, f"file://{media}/{path}")
