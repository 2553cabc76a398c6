"""General knowledge of how people ask for things in English. Nothing here belongs to one catalog."""

# Words of a request that say nothing about what is requested.
PLEASANTRIES = """
    please kindly thanks thank hi hello hey could would may might must shall can need want wish like help
    assist let know tell give provide able also really possible interested looking trying something anything
    us using via etc
"""

# In these two tables, each line holds words that are used for one another. A word may stand in several lines.
# Actions go with any subject, so sharing one says little about whether a tool serves a need.
ACTIONS = """
    get fetch retrieve read obtain show view display
    search find lookup query locate discover
    list enumerate browse show
    create add make new generate build insert
    update edit modify change set alter patch
    delete remove erase drop destroy clear purge
    send post publish submit notify
    run execute invoke launch start trigger
    stop cancel terminate abort kill halt
    save write store export persist
    copy duplicate clone
    move transfer relocate
    check verify validate
"""
SUBJECTS = """
    download fetch
    upload attach import
    convert transform
    calculate compute calculator
    analyze analyse analysis analytics
    summarize summarise summary overview
    recommend suggest
    buy purchase order shop
    book reserve
    reply respond answer
    login signin authenticate
    enable activate
    disable deactivate
    monitor track watch
    draw plot visualize chart graph diagram
    directory folder dir
    document doc
    image picture photo img
    movie film
    music song
    email mail inbox
    message msg
    website webpage site web
    url link
    database db sql
    repository repo
    issue ticket bug
    task todo
    meeting appointment event calendar
    user account member
    company organization organisation org
    settings configuration config preferences
    information info details
    statistics stats metrics
    price cost quote
    location place address
    route directions
    trip travel
    weather forecast
    news headlines
    paper article publication
    latest recent newest
    spreadsheet excel xlsx sheet
    presentation slides powerpoint pptx ppt
    markdown md
    command shell terminal
    kubernetes k8s
    cryptocurrency crypto
    application app
    environment env
"""

ABBREVIATIONS = {"pr": "pull request", "mr": "merge request", "dm": "direct message", "vm": "virtual machine"}
