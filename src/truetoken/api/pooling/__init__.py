"""Embeddings, reranking and classification, as OpenAI, Cohere, Jina, TEI and vLLM have them."""
