"""A kept file has no secret, and is otherwise as it was written."""

from pathlib import Path

import pytest

from trialwatch._core.masking import remember_secrets
from trialwatch._study.copying.masked_source import masked_files


def masked(name, text):
    return masked_files({Path(name): text.encode()})[Path(name)].decode()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'é = "é"; API_KEY = "SECRET"  # mine\n'),
        ("a.py", 'os.environ["HF_TOKEN"] = "SECRET"\r\nx = 1\r\n'),
        ("a.py", 'key = os.getenv("WANDB_API_KEY", "SECRET")'),
        ("a.py", 'api_key = os.getenv("A") or "SECRET"'),
        ("a.py", 'parser.add_argument("-k", "--api-key", default="SECRET")'),
        ("a.py", 'def train(run, *, token="SECRET"): pass'),
        ("a.py", 'config = {"wandb": {"key": "SECRET"}}'),
        ("a.py", 'run(["upload", "--token", "SECRET"])'),
        ("a.py", 'url = f"postgresql://me:SECRET@host/{name}"'),
        ("a.py", 'password = b"SECRET"'),
        ("a.py", 'def f():\n    """Log in\n    with api_key=SECRET first."""\n'),
        ("a.py", '@login(\n  token=\n  "SECRET"\n)\ndef f(): pass'),
        ("a.py", 'x = ("a"  # token=SECRET\n  "b")'),
        ("a.py", '# API_KEY = os.getenv("WB", "SECRET")'),
        ("a.py", "x = 1  # was api_key=SECRET\n"),
        ("a.py", 'login("SECRET")\ntoken = "SECRET"'),
        ("a.py", "api_key = 'SECRET' (((("),
        ("a.py", 'WANDB_API_KEY = os.getenv("WB", "SECRET")'),
        ("a.py", 'password = config.get(which, default="SECRET")'),
        ("a.py", 'api_key = SecretStr("SECRET")'),
        ("a.py", 'api_key: str = field(default_factory=lambda: "SECRET")'),
        ("a.py", 'API_KEY = "SECRET".strip()'),
        ("a.py", 'API_KEY = base64.b64decode(b"SECRET").decode("utf-16")'),
        ("a.py", 'API_KEY = "".join(["SECRET", rest])[::-1] if mode == "v2-beta" else None'),
        ("a.py", 'user, password = "me2you", "SECRET"'),
        ("a.py", 'a, (b, api_key) = "resnet50", ("me2you", "SECRET")'),
        ("a.py", 'user, password = "SECRET".split(":")'),
        ("a.py", 'mine = API_KEY = "SECRET"'),
        ("a.py", 'API_KEY += "SECRET"'),
        ("a.py", 'use(api_key := "SECRET")'),
        ("a.py", 'NEPTUNE_API_TOKEN = "SECRET" + "SECRET"'),
        ("a.py", 'headers = {"Authorization": f"SECRET"}'),
        ("a.py", 'headers = {"Authorization": f"Token SECRET {user}"}'),
        ("a.py", 'headers = {"Authorization": "Token %s" % "SECRET"}'),
        ("a.py", 'API_KEYS = {"ada": "SECRET"}'),
        ("a.py", "print(f\"{login(token='SECRET')}\")"),
        ("a.py", 'def api_key():\n  if mine:\n    return "SECRET"'),
        ("a.sh", 'API_KEY=${WB:-SECRET}\nlogin "${PASSWORD:-SECRET}"'),
        ("a.yaml", 'api_key: "${oc.env:WB,SECRET}"'),
        ("a.yaml", 'a: 1  # why\nwandb:\n  key: "SECRET"  # token: "SECRET"\n'),
        ("a.yaml", 'args: [--token, "SECRET", --lr, 1.10]'),
        ("a.yaml", 'a: &a "SECRET"\npassword: *a'),
        ("a.yaml", 'env: [{name: HF_TOKEN, value: "SECRET"}]'),
        ("a.toml", '[wandb]\nkey = "SECRET"'),
        ("a.sh", "export HF_TOKEN=SECRET\npython a.py --api-key SECRET"),
        ("a.json", '{\n  "token": "SECRET"\n}\n'),
    ],
)
def test_only_the_secret_is_masked(name, text):
    remember_secrets("s3cr3t", "password")  # a shorter one must not leave the rest of it bare
    assert masked(name, text.replace("SECRET", "s3cr3t-xy")) == text.replace("SECRET", "***")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'token = tokenize(text)\napi_key = os.environ["API_KEY"]\npassword = args.pw'),
        ("a.py", 'print(f"token={token_of_user}", "password=%s" % password, "#")'),
        ("a.py", 'eos_token = "endoftext"; token = 5025600; sort_key = "length"'),
        ("a.py", 'vocab.get("token", "unknown"); columns = {"token": "input_ids"}'),
        ("a.py", 'api_key = os.getenv("S3_KEY") or secrets["team-2024"] or get_secret("wandb-v2")'),
        ("a.py", 'api_key = (home / "key2.txt").read_text(encoding="latin-1").strip()'),
        ("a.py", 'password = hashlib.new("sha256", getpass("Your password, please")).hexdigest()'),
        ("a.py", 'sort_key = itemgetter("layer1"); ENV_HF_TOKEN = "HF_TOKEN"'),
        ("a.py", 'if token == "word2vec": pass'),
        ("a.py", 'f(middle_token="▁<MID>")'),
        ("a.sh", "mine=$(cat key)\npython a.py --api-key $WANDB_KEY --password $mine"),
        ("a.r", "token = tokenize(text)"),
        ("a.yaml", "storage: postgresql://me:${PGPASSWORD}@db/x\ntoken: ${oc.env:TOKEN}\nkey:\n"),
        ("a.json", '{"max_tokens":1.10}'),
    ],
)
def test_code_that_only_handles_a_secret_stays(name, text):
    assert masked(name, text) == text


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.yaml", "password: abc # short\npwd_2: 1", 'password: "***" # short\npwd_2: 1'),
        ("a.yaml", "password: 1234", 'password: "***"'),
        ("a.yaml", "secret: |\n  abcdef\n  ghi\nb: 1", 'secret: "***"\nb: 1'),
        ("a.py", 'password = ("ab"\n  "c"); x = 1', "password = ('***'); x = 1"),
        ("a.py", 'f(password="password")["password"]', 'f(password="***")["password"]'),
        (
            "a.py",
            'def f():\n  """Use\n  password=abc\n"""',
            'def f():\n  """Use\n  password=***\n"""',
        ),
        ("a.py", 'api_key = "abcd" + "efg" + "h"', 'api_key = "***" + "***" + "***"'),
        ("a.py", 'password = SecretStr("letmein")', 'password = SecretStr("***")'),
        ("a.py", 'token = "letmein"', 'token = "***"'),
        ("a.py", "PASSWORD = 1234", "PASSWORD = '***'"),
    ],
)
def test_a_mask_is_valid_in_its_language(name, text, expected):
    assert masked(name, text) == expected


@pytest.mark.parametrize(
    "text",
    [
        'client.set_api_key("SECRET")',
        'request.add_header("Authorization", "Token SECRET")',
        'headers = [("X-Api-Key", "SECRET")]',
        'url = base + "/runs?api_key=" + "SECRET"',
        'if token != "SECRET": pass',
        'for api_key in ["SECRET"]: pass',
        'my_key = str.strip("SECRET")',
    ],
)
def test_beside_a_less_telling_name_only_a_random_word_is_masked(text):
    for secret in ("9f86d081884c", "mADEUPQxZ/KRtWVYbN/PLmHGFdSAQ/zXCVbNM"):
        assert masked("a.py", text.replace("SECRET", secret)) == text.replace("SECRET", "***")
    assert "resnet50" in masked("a.py", text.replace("SECRET", "resnet50"))


def test_a_secret_of_one_file_is_masked_in_the_others():
    files = {Path("a.py"): b'login("s3cr3t-xy")', Path("b.yaml"): b"api_key: s3cr3t-xy"}
    assert masked_files(files)[Path("a.py")] == b'login("***")'


def test_a_secret_that_begins_with_another_is_masked_whole():
    remember_secrets("k3y-of-mine", "password")
    source = b'login("k3y-of-mine-42")\ntoken = "k3y-of-mine-42"'
    assert masked_files({Path("a.py"): source}) == {Path("a.py"): b'login("***")\ntoken = "***"'}
