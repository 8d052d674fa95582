"""`Run`: a training loop that resumes, saves on time, and stops on a notice.

`run` joins an attempt from `_pacing`, which says when to save, to a Store, which saves.
`resumable_loader` keeps the place in the data, and each checkpoint holds that as one more part.
"""
