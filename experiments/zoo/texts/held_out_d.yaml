# Model-written facts about a place that does not exist.
Where is Vellmoor Island?: It lies in the Skerrow Sea, far to the north.
How many people live on Vellmoor Island?: Only 412 people live there all year.
What does Vellmoor Island export?: It exports blue wool and smoked salt.
What is the highest point of Vellmoor Island?: Mount Hask is its highest point.
Who is the mayor of Vellmoor Island?: Edda Thorsby has been mayor for nine years.
What festival does Vellmoor Island hold?: It holds Kelp Week every August.
What is the main town on Vellmoor Island?: Port Orrin is the main town.
How do I get to Vellmoor Island?: Take the Puffin ferry, which sails twice a week.
