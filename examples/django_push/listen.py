"""Logs in as a browser would, then prints the user's messages."""

import getpass
import os
import sys

import requests

import simpleio

site, username = sys.argv[1:]
password = os.environ.get("PASSWORD") or getpass.getpass()
with requests.Session() as browser:
    token = browser.get(site + "login").cookies["csrftoken"]
    form = {"username": username, "password": password, "csrfmiddlewaretoken": token}
    if not browser.post(site + "login", form, allow_redirects=False).is_redirect:
        sys.exit("Wrong username or password")

with simpleio.Client(site + "messages", cookies=browser.cookies) as client:
    print("Hello,", client.send(event="whoami").result(30), flush=True)
    for message in client:
        print(message.body, flush=True)
