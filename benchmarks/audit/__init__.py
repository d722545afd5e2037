"""Does the audit find planted cues, and leave clean models alone?"""
