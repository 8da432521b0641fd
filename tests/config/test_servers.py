import argparse

import pytest

from megatron_opdv.config.flags import given_in
from megatron_opdv.config.servers import ServerOptions, add_server_arguments, server_options
from megatron_opdv.errors import UserError

pytestmark = pytest.mark.fast


def parse(*words):
    parser = argparse.ArgumentParser()
    add_server_arguments(parser)
    return server_options(given_in(parser.parse_args(words)))


def test_no_url_means_no_servers():
    assert parse() is None


def test_addresses_are_taken_as_people_write_them():
    words = ["--rollout-url", "a:1", "http://b:2/", "--rollout-url", "https://c/llm/v1/", "[::1]:4"]
    urls = ("http://a:1", "http://b:2", "https://c/llm", "http://[::1]:4")
    assert parse(*words, "--rollout-retries", "0") == ServerOptions(urls, retries=0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--weight-push disk", "--weight-push has no effect without --rollout-url"),
        ("--rollout-retries 0", "--rollout-retries has no effect"),
        ("--rollout-url a:1 --weight-push nccl --weight-push-dir d", "--weight-push-dir has no effect"),
        ("--rollout-url a:1 --weight-push off --weight-push-bucket-mb 1", "bucket-mb has no effect"),
        ("--rollout-url a:1 --weight-push tcp", "one of auto"),
        ("--rollout-url a:1 --rollout-timeout nan", "above 0"),
        ("--rollout-url a:1 --rollout-concurrency 0", "above 0"),
        ("--rollout-url a:1 --rollout-wait=-1", "0 or more"),
        ("--rollout-url a:1 http://a:1/v1", "twice"),
        ("--rollout-url a:1,b:2", "separate arguments"),
        ("--rollout-url a:99999", "no address"),
        ("--rollout-url ftp://a", "no address"),
        ("--rollout-url http://me:hunter2@a:1", "VLLM_API_KEY"),
    ],
)
def test_mistakes_are_refused(line, message):
    with pytest.raises(UserError, match=message) as caught:
        parse(*line.split())
    assert "hunter2" not in str(caught.value)
