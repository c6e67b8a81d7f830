"""The patient graph: code embeddings, and the search for each node's earlier neighbours."""
