"""The command line, and the only code that prints.

`commands` has a function for each command, with its help text and its exit status. `flags` gives
that function a flag for each option that the command's inputs declare. `output` calls the public
function of the same name and prints its answer, while `progress` shows how far it has come. `main`
lists the commands, and `help` gives their help and their usage errors one look.

Declaring the options takes Pydantic, so only the command that is run gets its flags. That keeps
`checkpace --help` quick.
"""
