"""`ddpfix verify SCRIPT`: run an unmodified script on several GPUs and on one, and compare.

In the command's process, `judging` orders the runs, `running` watches over one, and `causes` explains a
difference. In each of the script's processes, `recorder` sends `events`, with the help of `loaders`, `layers`
and `files`.

The run on several GPUs comes first, since the other has to be given its batches.
"""
