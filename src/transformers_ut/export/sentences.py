"""Text to judge an export on, for a user who gives none: news, reviews, captions, questions and messages."""

SENTENCES = """\
Maria Lopez flew from Madrid to Buenos Aires on Monday to meet officials of the World Bank.
Shares of Toyota and Honda fell in Tokyo after the Japanese government raised its fuel tax.
Liverpool beat Ajax by two goals in Amsterdam, and Peter Jansen was sent off.
The United Nations said that floods had closed the main road between Kenya and Uganda.
French farmers blocked the port of Calais, a spokesman for the European Commission said.
Professor Chen of Stanford University will speak in Boston about the history of China.
Police in Sydney arrested two Canadian men who had stolen a boat from the Red Cross.
Anna Kowalski won the marathon in Berlin, ahead of Grace Mutai of Kenya.
Siemens has agreed to build forty trains for Egypt, the company said in Munich.
President Obama met Angela Merkel at the White House before the summit in Chicago.
India need ninety runs to beat Australia in the last match of the World Cup.
The Bank of England left its interest rate unchanged, and the pound rose against the dollar.
Italian voters will choose a new mayor of Rome in May, Reuters reported.
David Miller left Microsoft last year and now runs a small bakery near Seattle.
Talks between Russia and Turkey ended in Geneva without an agreement on grain.
The Brazilian coach Carlos Silva has signed a contract with Real Madrid.
A storm moved north from Cuba towards Florida, and Delta cancelled its flights to Miami.
Ahmed Hassan, a doctor from Cairo, joined the World Health Organization in 2009.
Oil prices climbed after Saudi Arabia and Iraq told OPEC that they would pump less.
Sarah Thompson of the Labour Party asked why Scotland had received so little money.
I loved this film, and the ending made me cry with joy.
The plot is dull, the acting is worse, and I left after an hour.
Our room was clean and quiet, and the staff could not have been kinder.
The battery died after two days and nobody answered my emails.
It is not a bad book, but I would not read it again.
What a wonderful meal, and so cheap!
The parcel came late and the glass inside was broken.
These shoes fit well, although the colour is darker than in the picture.
Two children are playing with a red ball in the snow.
A woman in a blue coat is waiting for the bus.
An old man sits on a bench and reads the newspaper.
A brown dog jumps over a fence in the park.
Several workers are repairing the roof of a house.
A young girl rides her bicycle down a busy street.
Three musicians play on a stage in front of a large crowd.
A cook is cutting vegetables in a small kitchen.
What is the capital of Portugal?
How do I change the password of my account?
Who wrote the first dictionary of the English language?
Why does ice float on water?
Can you book a table for four people at seven tonight?
Where did you put the keys to the garage?
Please send me the report by Friday, so that I can read it before the meeting.
You have won a free holiday! Call this number now to claim your prize.
Sorry, I missed the train and will be about twenty minutes late.
I was charged twice for the same order and would like my money back.
Plants use sunlight to turn water and carbon dioxide into sugar.
The patient had a high fever and was given antibiotics for ten days.
The court ruled that the contract was not valid, because only one side had signed it.
If the program runs out of memory, close the other windows and start it again.
Mix the flour with the eggs and bake the cake for half an hour.
The invoice of 12 March 2021 came to $1,450, including tax.
Mary went to the garden. John took the apple to the kitchen. Where is Mary?
When the rain stopped, she opened the window and listened to the birds.
""".splitlines()
