"""Images on their way into a prompt: reading their files, and cutting them up for a tower.

Pillow is imported only when the first image arrives.
"""
