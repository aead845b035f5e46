"""Seeded text, pictures and sound with the statistics of real ones, so no data file is kept."""

import textwrap

import huggingface_hub
import numpy as np
import tokenizers
from PIL import Image, ImageDraw, ImageFont

SAMPLE_RATE = 16000
PROSE = """\
The potter lit the kiln before dawn, while the yard was still cold and the river could be heard \
behind the wall. For the first hours she kept the fire low, because water hides in clay that looks \
dry, and steam will split a bowl as surely as a hammer. Her apprentice carried wood from the shed \
and wrote the temperature in a notebook every twenty minutes. By noon the bricks around the door \
had begun to glow, and the smoke above the chimney had turned from grey to almost nothing. \
Neighbours stopped on their way to the market to ask when the pots would be ready, and she told \
each of them the same thing: three days to cool, and no promises. In the evening she pulled a \
small ring of glazed clay through the spy hole with an iron rod, dropped it into a bucket, and \
held it up to the lamp. The surface was still rough, so they went on feeding the fire until \
midnight. When the second ring came out smooth and green, they sealed every opening with wet sand \
and went to bed. On the fourth morning they took the door apart, one brick at a time. Two jars \
near the front had cracked, and a stack of plates had leaned together and fused, but the rest rang \
clearly when she tapped them. She set the best teapot aside for her mother, priced the others with \
a pencil, and began to weigh out the clay for the next firing, which was already overdue."""


def tokens(repository, count):
    """The first `count` tokens of PROSE, as a batch of one."""
    path = huggingface_hub.hf_hub_download(repository, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.no_padding()
    tokenizer.enable_truncation(count)
    return np.array(tokenizer.encode(PROSE).ids, np.int64).reshape(1, count)


def _planes(image):
    return (np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1).copy()


def scene(size):
    """Overlapping discs of every scale (the "dead leaves" model of photographs), in [-1, 1]."""
    random = np.random.default_rng(0)
    image = Image.new("RGB", (4 * size, 4 * size), "gray")
    draw = ImageDraw.Draw(image)
    for _ in range(6000):
        radius = min(6 / np.sqrt(random.uniform()), size)
        colour = random.uniform(30, 225) + random.normal(0, 20, 3)
        centre = tuple(random.uniform(0, 4 * size, 2))
        draw.circle(centre, radius, tuple(colour.clip(0, 255).astype(int)))
    return _planes(image.reduce(4))


def page(size):
    """PROSE printed on a square page, in [-1, 1]."""
    image = Image.new("RGB", (size, size), "ivory")
    font = ImageFont.load_default(size // 32)
    ImageDraw.Draw(image).text((24, 24), textwrap.fill(PROSE, 58), "black", font, spacing=12)
    return _planes(image)


def voice(seconds):
    """Sung vowels: the harmonics of a gliding pitch, shaped by moving formants."""
    random = np.random.default_rng(0)
    time = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    pitch = 125 + 25 * np.sin(2 * np.pi * 0.7 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE
    syllables = np.linspace(0, seconds, 4 * seconds + 1)
    formants = [
        np.interp(time, syllables, random.uniform(low, high, len(syllables)))
        for low, high in ((300, 800), (900, 2200), (2400, 3000))
    ]
    wave = sum(
        np.sin(k * phase) / k * sum(1 / (1 + ((k * pitch - f) / 90) ** 2) for f in formants)
        for k in range(1, 32)
    )
    wave *= np.sin(4 * np.pi * time) ** 2
    return (0.5 * wave / np.abs(wave).max() + random.normal(0, 0.002, time.size)).astype(np.float32)
