"""`hardneg mine`: from a table and its vectors, or a model, to a file that any trainer takes.

The work goes through these modules in turn:

1. `settings` holds what the user asked for.
2. `rows` reads the table, in any format of `layouts`, and the corpus. It chooses the anchors and the candidates.
3. `inputs` adds the relations and the vectors, which come from `given_vectors` or `vector_cache`.
4. `blocks` searches for the negatives.
5. `output` writes them in one of the `formats`, with a `record` from which they can be mined again.
"""
