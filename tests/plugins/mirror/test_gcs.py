"""The real gcsfs, with the narrow rights that a training job is given."""

import shutil

import pytest
import torch
from plugins.mirror.gcs_server import BUCKET, GCSServer
from plugins.mirror.places import Place, files_in, train

from hookfit import UsageError
from hookfit_mirror.address import Address
from hookfit_mirror.store import Store

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    with GCSServer() as server:
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("allowed", "folder"),
    [("", "/first"), ("", ""), ("team/", "/team/first"), ("team/first/", "/team/first")],
    ids=["objects only", "the whole bucket", "a prefix", "the run's prefix"],
)
def test_a_run_is_mirrored_into_an_empty_bucket_and_resumed(server, allowed, folder):
    server.allowed = allowed
    place = Place(f"gs://{BUCKET}{folder}", server.options)
    train(place.mirror(), epochs=1)
    shutil.rmtree("run")
    resumed, whole = train(place.mirror(), epochs=2), train(run_dir="whole", epochs=2)
    assert resumed.resumed and not server.refused
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert place.files() == files_in("run") == files_in(place.download("copy"))
    listed = {part["name"] for parts in place.manifest()["files"].values() for part in parts}
    assert {name.rpartition("/")[2] for name in server.objects if "parts/" in name} == listed


def test_only_one_job_creates_an_object(server):
    first, second = (Store(Address(f"gs://{BUCKET}/run", server.options)) for _ in range(2))
    assert first.create("manifests/a", b"first") and not second.create("manifests/a", b"second")


def test_a_url_outside_the_prefix_is_refused_at_the_first_answer(server):
    server.allowed = "team/"
    with pytest.raises(UsageError, match=r"(?s)Forbidden.*deleting objects under this URL"):
        train(Place(f"gs://{BUCKET}/other/first", server.options).mirror())
    assert len(server.refused) == 1 and not server.objects


def test_a_missing_bucket(server):
    with pytest.raises(UsageError, match=r"bucket 'misspelt'.*does not exist"):
        train(Place("gs://misspelt/first", server.options).mirror())
