"""Real clients embed, rerank and answer."""

import json

import openai
import pytest
from numpy.testing import assert_array_equal
from tokenizers import Tokenizer

from support.checkpoints import SMOL
from support.encoders import MINI, RERANKER, local
from support.serving import serving
from support.waiting import wait_until

DOCUMENTS = [
    "Bananas are rich in potassium.",
    "The capital of Australia is Canberra.",
    "Sydney is the largest city in Australia.",
    "Python is a programming language.",
]
QUESTION = "What is the capital of Australia?"


@pytest.fixture(scope="module")
def embedder():
    with serving(MINI) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def reranker():
    with serving(RERANKER) as endpoint:
        yield endpoint


def post(endpoint, path, **body):
    response = endpoint.fetch(path, body)
    return response.status, json.loads(response.text)


@pytest.mark.parametrize("settings", [{}, {"encoding_format": "float"}, {"dimensions": 16}])
def test_the_openai_client_gets_the_vectors_of_the_library(embedder, mini, settings):
    reply = embedder.client.embeddings.create(model="any", input=DOCUMENTS, **settings)
    expected = mini.embed(DOCUMENTS, dimensions=settings.get("dimensions"))
    assert_array_equal([each.embedding for each in reply.data], expected)
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert (reply.model, reply.system_fingerprint) == (MINI, mini.fingerprint)
    tokenizer = Tokenizer.from_file(f"{local(MINI)}/tokenizer.json")
    tokens = sum(sum(tokenizer.encode(text).attention_mask) for text in DOCUMENTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == tokens


def test_one_text_token_ids_truncation_and_a_long_reply(embedder, mini):
    def vectors(given, **more):
        reply = embedder.client.embeddings.create(model="any", input=given, extra_body=more)
        return [each.embedding for each in reply.data]

    for given in ("hello", [101, 7592, 102], [[101, 7592, 102]]):
        assert_array_equal(vectors(given), mini.embed("hello"))
    assert_array_equal(vectors("hello there", truncate_prompt_tokens=3), mini.embed("hello"))
    for field in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert_array_equal(vectors("word " * 300, **field), mini.embed("word " * 254))
    assert_array_equal(vectors(["a"] * 300, encoding_format="float"), mini.embed(["a"] * 300))


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (
            {"input": ["a", "word " * 300]},
            "input",
            "index 1 has 302 tokens, but the model's limit is 256",
        ),
        ({"input": []}, "input", "1 to 2048"),
        ({"input": ["a"] * 2049}, "input", "1 to 2048"),
        ({"input": ["a", {}]}, "input", "index 1"),
        ({"input": [{"role": "user"}]}, "input", "index 0"),
        ({"input": [1.5]}, "input", "token ids"),
        ({}, "input", "required"),
        ({"input": "a", "dimensions": 1000}, "dimensions", "384"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ({"input": "a", "input_type": "other"}, "prompt_name", "query"),
    ],
)
def test_a_bad_request_is_refused(embedder, body, param, words):
    status, reply = post(embedder, "/v1/embeddings", **body)
    assert (status, reply["error"]["param"]) == (400, param) and words in reply["error"]["message"]


def test_the_other_routes_work_or_name_the_kind_of_model(embedder, tiny_llama):
    assert embedder.client.models.list().data[0].max_model_len == 256
    assert post(embedder, "/tokenize", prompt="hello")[1]["tokens"] == [101, 7592, 102]
    assert post(embedder, "/detokenize", tokens=[7592])[1] == {"prompt": "hello"}
    for path in ("/health", "/ui/status", "/openapi.json", "/tokenizer_info"):
        assert embedder.fetch(path).status == 200
    before = embedder.metric("prompt_tokens_total")
    post(embedder, "/embeddings", input="hello")
    assert embedder.metric("prompt_tokens_total") == before + 3
    hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "model": "any"}
    hello |= {"prompt": "Hello", "input": "Hello", "input_prefix": "a", "input_suffix": "b"}
    for path in ("chat/completions", "completions", "responses", "messages", "infill"):
        response = embedder.fetch(f"/v1/{path}", hello)
        assert response.status == 400 and "is an embedding model" in response.text
    with (
        serving(tiny_llama) as endpoint,
        pytest.raises(openai.BadRequestError, match="no embeddings"),
    ):
        endpoint.client.embeddings.create(model="any", input="a")


def test_a_client_that_leaves_stops_its_work(embedder):
    before = embedder.metric("aborts_total")
    connection = embedder.send("/v1/embeddings", {"input": ["word " * 250] * 2000})
    wait_until(lambda: embedder.metric("requests_running"))
    connection.close()
    wait_until(lambda: embedder.metric("aborts_total") == before + 1)
    wait_until(lambda: embedder.state.budget.held_bytes == 0)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking_in_jinas_shape(reranker, path):
    documents = [{"text": text} for text in DOCUMENTS]
    status, reply = post(reranker, path, query=QUESTION, documents=documents, top_n=2)
    assert status == 200 and reply["model"] == RERANKER and reply["usage"]["total_tokens"] > 40
    assert reply["system_fingerprint"] == str(reranker.service.setup.fingerprint)
    assert [each["document"] for each in reply["results"]] == documents[1:3]
    _, reply = post(reranker, path, query=QUESTION, documents=DOCUMENTS, return_documents=False)
    assert [set(each) for each in reply["results"]] == [{"index", "relevance_score"}] * 4
    for bad in ({"documents": [3]}, {"documents": [{}]}, {"top_n": -1}, {"query": "a " * 600}):
        status, reply = post(reranker, path, **{"query": "a", "documents": ["b"]} | bad)
        assert status == 400 and reply["message"] == reply["detail"]


def test_each_of_the_rank_fields_is_read_once(reranker):
    document, fields = {"title": "a", "body": "b", "url": "c"}, ["title", "body", "title"]
    _, reply = post(reranker, "/rerank", query="a", documents=[document], rank_fields=fields)
    assert reply["results"][0]["document"] == {"text": "a\nb"}


def test_coheres_clients(reranker):
    import cohere

    for kind in (cohere.Client, cohere.ClientV2):
        client = kind("none", base_url=reranker.url)
        reply = client.rerank(model="any", query=QUESTION, documents=DOCUMENTS, top_n=2)
        assert [each.index for each in reply.results] == [1, 2]
    reply = client.rerank(model="any", query="a", documents=["b c", "b d"], max_tokens_per_doc=1)
    assert reply.results[0].relevance_score == reply.results[1].relevance_score


@pytest.mark.slow
def test_langchain_indexes_reranks_and_answers(embedder, reranker):
    from langchain_cohere import CohereRerank
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        base_url=f"{embedder.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    found = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).similarity_search(QUESTION, k=2)
    assert {each.page_content for each in found} == set(DOCUMENTS[1:3])
    ranking = CohereRerank(base_url=reranker.url, cohere_api_key="none", model="any", top_n=1)
    [best] = ranking.compress_documents(found[::-1], QUESTION)
    with serving(SMOL) as endpoint:
        chat = ChatOpenAI(
            base_url=f"{endpoint.url}/v1", api_key="none", temperature=0, max_tokens=20
        )
        assert "Canberra" in chat.invoke(f"{best.page_content}\n{QUESTION}").content
