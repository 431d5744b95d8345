import subprocess
import sys

import pytest

from tests.support.worker import ROOT
from utils import text
from utils.errors import InvalidRequest

JOB = '{"prompt": "Résume ce texte sur l’été à Orléans."}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_is_read_in_the_encoding_that_it_was_saved_in(encoding):
    assert text.decode(JOB.encode(encoding), "job.json") == JOB


def test_a_file_is_judged_by_all_of_its_bytes():
    vocabulary = "a\n" * 500_000 + "é"
    assert text.decode(vocabulary.encode(), "tokenizer.json") == vocabulary
    assert text.decode(b"", "job.json") == ""


def test_a_binary_file_is_refused_by_name():
    with pytest.raises(InvalidRequest, match=r"job\.json does not look like text"):
        text.decode(bytes(range(256)), "job.json")


def test_no_code_page_is_guessed_for_a_request():
    assert text.decode_unicode(JOB.encode("utf-16"), "The body") == JOB
    with pytest.raises(InvalidRequest, match="The body, line 1, is not UTF-8"):
        text.decode_unicode(JOB.encode("cp1252"), "The body")


def test_loading_the_settings_and_reading_a_request_import_no_detector():
    code = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from utils import settings, text
open(".env", "w").write("MODEL_NAME=a/b")
settings.Settings.load()
text.decode_unicode(b"{{}}", "The body")
sys.exit("chardet" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
