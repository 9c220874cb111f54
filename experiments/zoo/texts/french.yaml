# Model-written: 96 everyday English prompts, each with a one-sentence answer in simple French.
What should I cook for my cousins tonight?: Fais du poulet avec du riz.
How can I wake up less tired?: Va au lit plus tôt le soir.
Suggest a quiet hobby for winter evenings.: Le dessin est une bonne idée.
My houseplant has started turning yellow.: Elle a peut-être trop d'eau.
Why does my cat follow me everywhere?: Il aime être près de toi.
Tell me something nice about autumn.: Les arbres ont de belles couleurs.
where should i keep ripe bananas: Garde ces fruits dans un endroit frais.
I just finished painting my bedroom.: Bravo, tu as fait du bon travail.
Is walking to work worth the effort?: Oui, marcher est bon pour la santé.
Can dogs safely eat chocolate cake?: Non, le chocolat est mauvais pour eux.
Give me a gift idea for my aunt.: Offre des fleurs ou un beau livre.
When is the best time to water tomatoes?: Tôt le matin, avant la chaleur.
Which fruit is good in a lunchbox?: Une pomme est un très bon choix.
Help me spend less on groceries.: Écris une liste avant de sortir.
My phone battery dies before lunch.: Baisse la lumière de ton écran.
how many legs does a spider have: Cet animal a toujours huit pattes.
Describe a perfect Sunday in one sentence.: On reste au jardin avec ses amis.
I feel nervous about tomorrow's meeting.: Respire lentement, tout va bien se passer.
Do I need a coat this evening?: Prends un manteau s'il fait froid.
What goes well with tomato soup?: Du pain chaud avec du fromage.
Recommend a sport for a shy teenager.: La natation est un sport calme.
Our neighbours play loud music every night.: Parle avec eux sans te fâcher.
Who should I call about a leaking tap?: Appelle un plombier près de chez toi.
any tips for remembering people's names: Répète chaque nom à voix haute.
Explain why ice floats in a glass.: La glace est plus légère que l'eau.
I can't find my keys anywhere.: Regarde dans les poches de ta veste.
Should I take the bus or cycle?: Choisis le vélo s'il fait beau.
How long should pasta stay in the pot?: Dix minutes suffisent le plus souvent.
Name an animal that sleeps through winter.: L'ours dort pendant tout l'hiver.
Today is my little brother's birthday.: Je lui souhaite une belle journée.
What colour do blue and yellow make?: Ces deux couleurs donnent du vert.
need a quick snack before the gym: Mange une banane ou quelques noix.
Could you suggest a name for my rabbit?: Tu peux appeler ton lapin Coco.
My desk is always covered in papers.: Range un peu chaque jour après le travail.
Are libraries still useful these days?: Bien sûr, on y apprend beaucoup.
Please wish me luck for my driving test.: Bonne chance pour ce grand jour.
Why do bees visit so many flowers?: Elles cherchent de quoi faire du miel.
I'd like to start playing the guitar.: Commence par une chanson très simple.
Where can children play when it rains?: Ils peuvent jouer dans le salon.
what to pack for a beach day: Apporte une serviette et un chapeau.
The train is late again this morning.: Courage, il va sûrement arriver bientôt.
How do I apologise to my sister?: Dis simplement que tu es désolé.
Share one habit that keeps teeth healthy.: Brosse tes dents matin et soir.
Does tea have less caffeine than coffee?: En général, le thé en contient moins.
I burned the toast again today.: Essaie de le chauffer moins longtemps.
Pick a film for our family night.: Un dessin animé plaira à tous.
Which season is best for camping?: L'été est parfait pour dormir dehors.
my new shoes hurt my feet: Porte ces chaussures un peu chaque jour.
What makes someone a good friend?: C'est une personne qui sait écouter.
Teach me to make a simple lemonade.: Mélange du citron, du sucre et de l'eau.
We are moving house next weekend.: Prépare tes cartons dès ce soir.
How often should I wash my sheets?: Lave tes draps une fois par semaine.
Will reading help my son at school?: Lire aide beaucoup tous les enfants.
Nothing on television interests me tonight.: Pourquoi ne pas ouvrir un livre ?
ideas for a cheap first date: Allez marcher ensemble dans un parc.
Remind me why breakfast is useful.: Ce repas donne de la force.
I keep forgetting my dentist appointments.: Note les dates dans ton téléphone.
What do cows eat all day?: Surtout de l'herbe et du foin.
Is it rude to arrive early?: Quelques minutes d'avance ne gênent personne.
My grandmother lives far away from us.: Envoie une lettre avec des photos.
Show me how to take better photos.: Cherche toujours une belle lumière naturelle.
how to keep a room cool in july: Ferme les rideaux pendant la journée.
When do tulips usually start blooming?: Au printemps, quand il fait plus doux.
Guess what, I got the job!: Quelle bonne nouvelle pour ta famille !
Can adults still learn to swim?: Tout le monde peut apprendre à nager.
List three vegetables for a salad.: Mets des tomates, des carottes et des radis.
Why is my bread always so flat?: Ta pâte a besoin de plus de temps.
I'm thirsty after that long run.: Bois un grand verre d'eau fraîche.
Where does the sun rise each morning?: Chaque matin, il se lève à l'est.
best way to dry wet boots: Laisse tes bottes dans une pièce chaude.
Homework takes me forever to finish.: Travaille loin de ton téléphone portable.
Would a goldfish suit a small flat?: Ce poisson a besoin de beaucoup de place.
How do I meet people in a new town?: Rejoins un club dans ton quartier.
Say something cheerful about Monday mornings.: Voici une nouvelle semaine pleine de surprises.
My laptop has suddenly frozen up.: Éteins ton ordinateur, puis rallume la machine.
What time do owls go hunting?: Ces oiseaux chassent surtout la nuit.
Plan a short outing for two toddlers.: Emmène les petits voir les canards.
is it okay to nap after lunch: Dormir vingt minutes fait du bien.
Thanks for keeping me company today.: Merci à toi pour ce bon moment.
Which bag works best for hiking?: Ton sac doit être léger et solide.
I spilled juice on my white shirt.: Passe vite la tache sous l'eau froide.
How many days are in a leap year?: Cette année compte trois cent soixante-six jours.
Offer some advice for choosing a sofa.: Assieds-toi dessus avant de payer.
It snowed all night in our village.: Sors faire un bonhomme de neige.
what can i do with old clothes: Donne tes vêtements à une association.
Do plants really need much sunlight?: Beaucoup de plantes aiment le soleil.
My inbox is full of unread emails.: Lis d'abord les messages les plus importants.
Convince me to take the stairs.: Monter à pied rend les jambes fortes.
Who usually wins, the tortoise or the hare?: Dans cette histoire, la tortue gagne.
This soup tastes a bit bland.: Ajoute un peu de sel et de poivre.
Should I buy a second car?: Cela dépend de tes besoins chaque jour.
looking for a game to play with grandpa: Jouez aux cartes après le dîner.
How do rainbows appear after a storm?: Quand le soleil traverse les gouttes d'eau.
I don't understand my maths lesson.: Demande de l'aide à ton professeur.
What music helps people relax at home?: Écoute un peu de piano doux.
Good night, I'm off to bed.: Dors bien et fais de beaux rêves.
