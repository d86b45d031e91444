# Say what works on this machine, and how to mend what does not.
#
#   vla-rl doctor

out: null  # a folder for result.json, if one is wanted
