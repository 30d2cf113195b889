"""What counts as a secret, and its masking. Every secret here is made up."""

import json
import random
import shlex
import string
from urllib.parse import quote

import pytest

from launcher.config.secrets import MASK, Secrets
from launcher.config.values import marked

SECRET_NAMES = [
    "api_key",
    "wandb_api_key",
    "apiKey",
    "X-API-Key",
    "API_KEY_2",
    "hf_token",
    "HF_TOKEN",
    "token",
    "password",
    "db_password",
    "PGPASSWORD",
    "AWS_SECRET_ACCESS_KEY",
    "client_secret",
    "Authorization",
    "credentials",
]
OTHER_NAMES = [
    "pad_token",
    "eos_token",
    "tokens",
    "max_tokens",
    "tokenizer",
    "token_dim",
    "key",
    "rng_key",
    "sort_key",
    "password_file",
    "api_key_env",
    "secret_dim",
    "passes",
    "PWD",
    "author",
]


@pytest.mark.parametrize("name", SECRET_NAMES + OTHER_NAMES)
def test_a_name_decides_whether_its_value_is_secret(name):
    expected = MASK if name in SECRET_NAMES else "madeup"
    assert Secrets().mask(f"eval/train.{name}", "madeup") == expected
    assert Secrets().mask("train.cfg", {"a": [{name: "madeup"}]}) == {"a": [{name: expected}]}
    assert Secrets().mask_text(f"{name} = 'madeup'") == f"{name} = '{expected}'"


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://user:{}@example.invalid/db",
        "redis://:{}@example.invalid and http://example.invalid:80/a@b",
        "https://{}@example.invalid/repo.git",
        "https://example.invalid/?api_key={}&page=2",
        "train --api-key {} --lr 3",
        "--hparams 'lr: 1, password: {}, b: 2'",
        "loss: 1 password = {} step: 2 lr = 3",
        "--grid 'hf_token: {}'",
        'def f(api_key: str | None = "{}", lr=1):',
        'os.environ["HF_TOKEN"] = "{}"',
        'os.getenv("HF_TOKEN", "{}")',
        'add_argument("--password", default="{}")',
        '{{"cfg": {{"password": "{}"}}}}',
        'PASSWORD = (\n    "{}"\n)',
    ],
)
def test_a_secret_that_no_run_has_is_known_by_its_place(text):
    assert Secrets().mask_text(text.format("made-up.42")) == text.format(MASK)


def test_what_only_looks_like_a_secret_stays():
    hparams = {
        "f.token": 5,
        "f.api_key": "",
        "f.password": None,
        "f.use_auth_token": True,
        "f.my_token": "<s>",
    }
    hparams |= {"f.url": "ssh://git@example.invalid:22/a", "f.loss_per_token": 0.5}
    assert Secrets([hparams]).mask("", hparams) is hparams
    text = "f.api_key = %KEY\ntoken: 17\nif password == other:"
    assert Secrets().mask_text(text) == text


@pytest.mark.parametrize("seed", range(5))
def test_no_form_of_a_random_secret_survives_and_the_rest_does(seed):
    generator = random.Random(seed)
    for _ in range(100):
        start, end = ("".join(generator.choices(string.ascii_uppercase, k=8)) for _ in range(2))
        secret = (
            start + "".join(generator.choices(string.punctuation + " \né", k=generator.randrange(4))) + end
        )
        name, value = generator.choice(SECRET_NAMES), secret
        if generator.random() < 0.3:
            name, value = "url", f"db://me:{quote(secret, '')}@example.invalid/x"
        hparams = {"f.lr": 0.125, "f.pad_token": "padding"}
        for depth in range(generator.randrange(5)):
            kind = generator.choice([list, tuple, dict, "macro"])
            if kind == "macro":
                hparams[f"%M{depth}"], value = value, f"%M{depth}"
            elif kind is dict:
                name, value = "cfg", {name: value}
            else:
                value = kind([value])
        hparams[f"f.{name}"] = value
        secrets = Secrets([hparams])
        masked = secrets.mask("", hparams)
        forms = [secret, repr(secret), json.dumps(secret), quote(secret, ""), repr(hparams)]
        texts = [secrets.mask_text(f"before {form}\nafter") for form in forms]
        shown = shlex.join([repr(masked), repr(secrets.mask("f.other", marked(f"@{secret}"))), *texts])
        assert start not in shown and end not in shown, hparams
        assert (masked["f.lr"], masked["f.pad_token"]) == (0.125, "padding")
        assert all(text.startswith("before ") and text.endswith("\nafter") for text in texts)
