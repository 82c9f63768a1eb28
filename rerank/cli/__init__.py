"""The `rerank` command. Commands import the library when they run, so help comes at once."""
