"""Retrieves, reranks and answers with LlamaIndex, as docs/retrieval.md sets it up. Prints what it found."""

import json
import sys

from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank

url, key, question, *notes = sys.argv[1:]
embeddings = OpenAILikeEmbedding(api_base=f"{url}/v1", api_key=key, model_name="any")
reranker = CohereRerank(base_url=url, api_key=key, top_n=1)
chat = OpenAILike(
    api_base=f"{url}/v1", api_key=key, model="stoker", is_chat_model=True, temperature=0, max_tokens=16
)

index = VectorStoreIndex.from_documents([Document(text=note) for note in notes], embed_model=embeddings)
answer = index.as_query_engine(llm=chat, similarity_top_k=2, node_postprocessors=[reranker]).query(question)
(best,) = answer.source_nodes
print(json.dumps([best.text, best.score, str(answer)]))
