"""Readers that copy the rows of files, folders and Hub datasets into a row store."""
