"""`Run`: a training loop that resumes, saves on time, and stops on a notice.

`run` joins an attempt from `_pacing`, which says when to save, to a Store, which saves.
`resumable_loader` counts epochs over `data`, which keeps the place within one, and each checkpoint
holds that as one more part. `mid_step` saves when a notice comes in an evaluation inside the body.
"""
