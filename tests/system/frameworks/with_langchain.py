"""Retrieves, reranks and answers with LangChain, as docs/retrieval.md sets it up. Prints what it found."""

import json
import sys

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, key, question, *notes = sys.argv[1:]
embeddings = OpenAIEmbeddings(base_url=f"{url}/v1", api_key=key, check_embedding_ctx_length=False)
reranker = CohereRerank(base_url=url, cohere_api_key=key, model="any", top_n=1)
chat = ChatOpenAI(base_url=f"{url}/v1", api_key=key, model="stoker", temperature=0, max_tokens=16)

found = InMemoryVectorStore.from_texts(notes, embeddings).similarity_search(question, k=2)
(best,) = reranker.compress_documents(found, question)
pieces = [chunk.content for chunk in chat.stream(f"{best.page_content}\n{question}")]
print(json.dumps([best.page_content, best.metadata["relevance_score"], "".join(pieces)]))
