system: You are a travel guide. Answer from the notes, in one sentence.
lisbon: |
  Notes on Lisbon. The best view is from the castle of São Jorge. Tram 28 climbs through the old town.
  The local sweet is a custard tart.
oslo: |
  Notes on Oslo. The best view is from the roof of the opera house. Ferries leave for the islands all day.
  The local sweet is a waffle with brown cheese.
kyoto: |
  Notes on Kyoto. The best view is from the temple of Kiyomizu-dera. A bamboo grove lies to the west.
  The local sweet is a rice cake with red beans.
traveller:
  text: The traveller is called {name}, and stays for {days} days.
  slots: {name: 6, days: 4}
tone:
  one_of:
    formal: Be formal.
    casual: Be casual.
