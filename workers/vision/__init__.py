"""From a picture to the embeddings of its tokens."""
